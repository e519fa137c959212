//! The limit on the size of core dumps. These make only raw system calls, so they can run between fork and exec.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For a process that holds keys. The hard limit stays, because raising it again takes a capability that root may lack.
pub fn forbid() {
    // Lowering a limit cannot fail.
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), ..getrlimit(Resource::Core) });
}

/// For containerd, whose limit the pods inherit. As a Go program it dumps no core itself unless `GOTRACEBACK` asks for one.
pub(super) fn allow() {
    let maximum = getrlimit(Resource::Core).maximum;
    // After an upgrade the agent still has the hard limit of the unit that it was started with.
    if maximum == Some(0) {
        let _ = setrlimit(Resource::Core, Rlimit { current: None, maximum: None });
    } else {
        let _ = setrlimit(Resource::Core, Rlimit { current: maximum, maximum });
    }
}
