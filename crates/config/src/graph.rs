//! The order of things that need each other, such as documents or add-ons. It takes linear time.

/// Each number after all that it needs, and then each cycle. What hangs on a cycle is in neither.
pub fn order(needs: &[Vec<usize>]) -> (Vec<usize>, Vec<Vec<usize>>) {
    let mut needed_by = vec![Vec::new(); needs.len()];
    for (one, its_needs) in needs.iter().enumerate() {
        its_needs.iter().for_each(|need| needed_by[*need].push(one));
    }
    let mut awaited: Vec<_> = needs.iter().map(Vec::len).collect();
    let mut order: Vec<_> = (0..needs.len()).filter(|one| awaited[*one] == 0).collect();
    let mut next = 0;
    while let Some(&done) = order.get(next) {
        for &waiting in &needed_by[done] {
            awaited[waiting] -= 1;
            order.extend((awaited[waiting] == 0).then_some(waiting));
        }
        next += 1;
    }

    let mut is_seen = vec![false; needs.len()];
    let mut cycles = Vec::new();
    for start in (0..needs.len()).filter(|one| awaited[*one] > 0) {
        let mut trail = Vec::new();
        let mut at = Some(start);
        while let Some(one) = at.filter(|one| !std::mem::replace(&mut is_seen[*one], true)) {
            trail.push(one);
            at = needs[one].iter().copied().find(|need| awaited[*need] > 0);
        }
        cycles.extend(trail.iter().position(|one| Some(*one) == at).map(|first| trail.split_off(first)));
    }
    (order, cycles)
}
