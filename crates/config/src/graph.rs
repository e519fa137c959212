//! Topological sorting, for documents and add-ons. It takes linear time.

/// `needs[i]` lists the dependencies of item `i`. Returns the items with each after its dependencies, and the cycles.
/// An item that only depends on a cycle is in neither.
pub fn order(needs: &[Vec<usize>]) -> (Vec<usize>, Vec<Vec<usize>>) {
    let mut needed_by = vec![Vec::new(); needs.len()];
    for (item, dependencies) in needs.iter().enumerate() {
        for need in dependencies {
            needed_by[*need].push(item);
        }
    }
    let mut unmet: Vec<_> = needs.iter().map(Vec::len).collect();
    let mut order: Vec<_> = (0..needs.len()).filter(|item| unmet[*item] == 0).collect();
    let mut next = 0;
    while let Some(&done) = order.get(next) {
        for &waiting in &needed_by[done] {
            unmet[waiting] -= 1;
            if unmet[waiting] == 0 {
                order.push(waiting);
            }
        }
        next += 1;
    }

    let mut is_seen = vec![false; needs.len()];
    let mut cycles = Vec::new();
    for start in (0..needs.len()).filter(|item| unmet[*item] > 0) {
        let mut trail = Vec::new();
        let mut at = Some(start);
        while let Some(item) = at
            && !is_seen[item]
        {
            is_seen[item] = true;
            trail.push(item);
            at = needs[item].iter().copied().find(|need| unmet[*need] > 0);
        }
        if let Some(first) = trail.iter().position(|item| Some(*item) == at) {
            cycles.push(trail.split_off(first));
        }
    }
    (order, cycles)
}
