//! What a binary needs that has the GNU C Library linked in, as the packages' has.

use std::ffi::{c_char, c_int};

/// Keeps the library to the sources of names that are built into it. It would load any other that `nsswitch.conf` names
/// from the host, where that is made for another version of the library, and crash.
#[allow(unsafe_code)]
pub fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"services", c"files")] {
        // SAFETY: this is the signature in <nss.h>, and both strings are static and end in a zero.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
