//! Several scenarios on one cluster, and the evidence when one fails.

use std::{
    env, fs,
    io::{self, Write},
    panic::{self, AssertUnwindSafe},
    path::Path,
    thread,
    time::Instant,
};

use evenkeel_api::layout::LOGS;

use crate::harness::Node;

/// For debugging: only the scenarios whose names contain one of these comma-separated words run.
const CHOICE: &str = "EVENKEEL_TEST_SCENARIOS";

/// What scenarios run on.
pub trait Fixture {
    fn print_evidence(&self);
}

pub type Scenario<S> = fn(&S);

/// Calls [`run_all`] with the named functions. `long(f)` is a long variation, which runs only where ignored tests do.
macro_rules! scenarios {
    ($fixture:expr, $($scenario:expr),+ $(,)?) => {
        $crate::scenario::run_all(&$fixture, &[$((stringify!($scenario), {
            #[allow(unused_imports, reason = "only some scenarios are long")]
            use std::convert::identity as long;
            $scenario
        })),+])
    };
}
pub(crate) use scenarios;

/// Whether this run includes the long variations.
pub fn runs_long() -> bool {
    let has_choice = env::var(CHOICE).is_ok_and(|choice| !choice.is_empty());
    has_choice || env::args().any(|arg| arg == "--include-ignored" || arg == "--ignored")
}

/// Runs each scenario in turn. A failure is reported at the end, and does not hide the later ones.
pub fn run_all<S: Fixture>(fixture: &S, scenarios: &[(&str, Scenario<S>)]) {
    run_closures(fixture, scenarios);
}

/// As [`run_all`], for scenarios that are made from the rows of a table.
pub fn run_closures<S: Fixture>(fixture: &S, scenarios: &[(&str, impl Fn(&S))]) {
    let choice = env::var(CHOICE).unwrap_or_default();
    let runs_long = runs_long();
    let (scenarios, long): (Vec<_>, Vec<_>) =
        scenarios.iter().partition(|(name, _)| runs_long || !name.starts_with("long("));
    for (name, _) in long {
        // Written past the test runner, which hides what a passing test prints.
        writeln!(io::stderr(), "scenario {name} ... ignored").unwrap();
    }
    let (chosen, skipped): (Vec<_>, Vec<_>) =
        scenarios.into_iter().partition(|(name, _)| choice.split(',').any(|word| name.contains(word)));
    assert!(!chosen.is_empty(), "{CHOICE} names none of this test's scenarios");
    if !skipped.is_empty() {
        writeln!(io::stderr(), "{CHOICE} is set, so {} scenarios are SKIPPED", skipped.len()).unwrap();
    }
    let mut failed = Vec::new();
    for (name, scenario) in chosen {
        let start = Instant::now();
        if panic::catch_unwind(AssertUnwindSafe(|| scenario(fixture))).is_err() {
            fixture.print_evidence();
            failed.push(name);
        }
        eprintln!("scenario {name} took {:.1?}", start.elapsed());
    }
    assert!(failed.is_empty(), "these scenarios failed: {failed:?}");
}

impl Fixture for Node {
    fn print_evidence(&self) {
        let lines = if self.lab.spec().hosts > 2 { 2 } else { 8 };
        let script = format!(
            "test -e {LOGS} || {{ echo it is no node; exit; }}
            timeout 10 evenkeel status --local
            tail -n {} {LOGS}/agent.log
            find {LOGS} /var/log/pods -name '*.log' ! -name agent.log ! -name '*audit*' -exec tail -v -n {lines} {{}} +
            evenkeel kubeconfig > /dev/null 2>&1 || exit
            timeout 5 evenkeel kubectl get nodes,pods -A -o wide
            timeout 5 evenkeel kubectl events -A --types Warning | tail -n {lines}",
            5 * lines + 5
        );
        match self.host.run(["sh", "-c", &format!("{{ {script}; }} 2>&1 | grep . | cut -c -250")]) {
            Ok(finished) => {
                eprintln!("---- {} at the failure ----\n{}{}", self.name(), finished.stdout, finished.stderr)
            }
            Err(error) => eprintln!("cannot look into {}: {error:#}", self.name()),
        }
        // The lab is about to go, and a failing test must not fail again here.
        let _ = keep_logs(self);
    }
}

fn keep_logs(node: &Node) -> io::Result<()> {
    let test = thread::current().name().unwrap_or("main").replace("::", "-");
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("failures").join(test).join(node.name());
    let logs = fs::read_dir(node.host.path(LOGS))?;
    fs::create_dir_all(&directory)?;
    for log in logs.flatten().filter(|log| log.path().is_file()) {
        fs::copy(log.path(), directory.join(log.file_name()))?;
    }
    eprintln!("its logs are in {}", directory.display());
    Ok(())
}
