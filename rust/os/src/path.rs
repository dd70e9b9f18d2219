//! Paths from users. Job files and Python pass them on without a shell's expansion.

use std::env;
use std::path::{Path, PathBuf};

/// The path in the variable `name`, unless that is unset or blank.
pub fn from_env(name: &str) -> Option<PathBuf> {
    from_user(Path::new(&env::var_os(name)?))
}

/// `path` with a leading `~` as the home folder, unless it is blank.
pub fn from_user(path: &Path) -> Option<PathBuf> {
    let at_home = || Some(env::home_dir()?.join(path.strip_prefix("~").ok()?));
    let is_blank = path.as_os_str().as_encoded_bytes().trim_ascii().is_empty();
    (!is_blank).then(|| at_home().unwrap_or_else(|| path.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leading_tilde_and_a_blank_are_special() {
        let (home, read) = (env::home_dir().unwrap(), |text: &str| from_user(Path::new(text)));
        assert_eq!(["~", "~/a b"].map(read), [Some(home.clone()), Some(home.join("a b"))]);
        assert_eq!(["", " \t"].map(read), [None, None]);
        for plain in ["a/~/b", "~a", " a", "/"] {
            assert_eq!(read(plain), Some(plain.into()));
        }
    }
}
