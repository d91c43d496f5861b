//! Where Debian's packages are, and the keys that sign them. The host's apt knows both, even on Ubuntu.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::output_of;

pub const VARIABLE: &str = "SOFTEFA_DEBIAN_MIRROR";
pub const KEYRING_PACKAGE: &str = "debian-archive-keyring";
pub const KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.gpg";
/// apt's own tools describe Debian's archive here, for the day when a user wants to add it.
const TEMPLATE: &str = "usr/share/python-apt/templates/Debian.info";
const RELEASES: &str = "bullseye bookworm trixie forky duke sid oldstable stable testing unstable";

/// Whatever must be downloaded goes into `scratch`.
pub fn url(scratch: &Path) -> Result<String> {
    if let Some(url) = env::var(VARIABLE).ok().filter(|url| !url.is_empty()) {
        ensure!(!url.contains(char::is_whitespace), "{VARIABLE} must be one URL");
        return Ok(url);
    }
    let found = from_sources()?.map_or_else(|| from_template(scratch), Ok);
    found.with_context(|| {
        format!("this machine's apt knows no Debian mirror; set {VARIABLE} to the URL of one")
    })
}

pub fn keyring(scratch: &Path) -> Result<PathBuf> {
    file_of(KEYRING_PACKAGE, KEYRING, scratch)
        .with_context(|| format!("install {KEYRING_PACKAGE}, which verifies the guests' packages"))
}

/// Returns the host's first source that has a Debian release, and not just its security updates.
fn from_sources() -> Result<Option<String>> {
    let query = ["indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"];
    let sources = String::from_utf8(output_of(Command::new("apt-get").args(query))?)?;
    let sources = sources.lines().filter_map(|line| line.split_once(' '));
    let debian = sources.filter(|(release, _)| RELEASES.split(' ').any(|it| it == *release));
    Ok(debian.min_by_key(|(_, url)| !url.ends_with("/debian/")).map(|(_, url)| url.into()))
}

fn from_template(scratch: &Path) -> Result<String> {
    let template = fs::read_to_string(file_of("python-apt-common", TEMPLATE, scratch)?)?;
    let mut urls = template.lines().filter_map(|line| Some(line.strip_prefix("BaseURI:")?.trim()));
    Ok(urls.find(|url| url.ends_with("/debian/")).context("apt's description of Debian has no URL")?.into())
}

/// Returns a file of one of the host's packages, which its apt fetches and verifies if it is not installed.
fn file_of(package: &str, file: &str, scratch: &Path) -> Result<PathBuf> {
    let (installed, unpacked) = (Path::new("/").join(file), scratch.join(package));
    if installed.exists() {
        return Ok(installed);
    }
    fs::create_dir(&unpacked)?;
    output_of(Command::new("apt-get").args(["-qq", "download", package]).current_dir(&unpacked))
        .with_context(|| format!("cannot download {package}; has `apt-get update` run?"))?;
    let archive = fs::read_dir(&unpacked)?.next().context("apt has downloaded nothing")??.path();
    output_of(Command::new("dpkg-deb").arg("--extract").args([&archive, &unpacked]))?;
    Ok(unpacked.join(file))
}
