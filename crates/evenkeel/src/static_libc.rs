//! For a build with glibc linked statically, as in the .deb and .rpm packages.

use std::ffi::{c_char, c_int};

/// Limits glibc to its built-in name services. It would otherwise load the host's NSS modules that `nsswitch.conf`
/// names, which are built for another version of glibc, and crash.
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
