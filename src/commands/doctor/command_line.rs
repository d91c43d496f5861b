//! The settings that a command would run with.

use std::env;
use std::ffi::OsString;

#[derive(Clone, Copy)]
pub struct CommandLine<'a>(pub &'a [OsString]);

impl CommandLine<'_> {
    /// Finds `NAME=VALUE` or `NAME VALUE`, as `env`, `-x`, `-genv` and `--mca` take them.
    pub fn given(self, name: &str) -> Option<String> {
        let words = self.0.iter().filter_map(|word| word.to_str());
        words.flat_map(|word| word.splitn(2, '=')).skip_while(|word| *word != name).nth(1).map(Into::into)
    }

    pub fn variable(self, name: &str) -> Option<String> {
        self.given(name).or_else(|| env::var(name).ok()).filter(|value| !value.is_empty())
    }
}

/// A list of Open MPI's or libfabric's names the components to use, or after `^` those to leave out.
pub fn excludes(list: &str, component: &str) -> bool {
    let names_it = list.trim_start_matches('^').split(',').any(|name| name.trim() == component);
    !list.is_empty() && names_it == list.starts_with('^')
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_excludes_by_naming_or_by_leaving_out() {
        assert_eq!(
            ["^ofi", "^psm,ofi", "psm2", "ofi", "^psm", ""].map(|list| super::excludes(list, "ofi")),
            [true, true, true, false, false, false]
        );
    }
}
