//! Where a node keeps its local volumes by default.

pub const DEFAULT_DIRECTORY: &str = "/var/lib/evenkeel-volumes";

#[cfg(test)]
mod tests {
    use std::path::Path;

    use evenkeel_api::volumes::Location;

    #[test]
    fn only_a_path_that_we_would_create_is_a_volume() {
        let ours = Location::of_claim(Path::new("/srv/"), "1-a");
        assert_eq!(Location::of_data(Path::new("/srv/pvc-1-a/data")), Some(ours.clone()));
        assert_eq!(Location::of_entry(&ours.image()), Some(ours.clone()));
        assert_eq!(Location::of_entry(&ours.resize_marker()), None);
        for other in ["/home", "/srv/home/data", "srv/pvc-1/data", "/srv/pvc-/data", "/srv/pvc-1.img/data"] {
            assert_eq!(Location::of_data(Path::new(other)), None, "{other}");
        }
        assert!(!Location::of_claim(Path::new("/srv"), "1/../../etc").is_valid());
    }
}
