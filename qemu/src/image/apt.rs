//! Debian 13's packages, through an apt that has its own state and installs nothing.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use softefa_os::stderr::say;
use tempfile::TempDir;

use super::{last_lines, output_of};

pub const STABLE: &str = "trixie";
pub const BACKPORTS: &str = "trixie-backports";
const MIRROR: &str = "SOFTEFA_DEBIAN_MIRROR";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// These settings of the host's apt say how it reaches its mirror. Its hooks and sources are left out.
const INHERITED: [&str; 4] = ["Acquire::http", "Acquire::Check-", "Acquire::Force", "Acquire::Retries"];
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);

pub struct Apt(TempDir);

impl Apt {
    /// Keeps its files under `parent` until it is dropped.
    pub fn new(parent: &Path) -> Result<Self> {
        let host = output_of(Command::new("apt-config").arg("dump"))
            .context("guests are made with apt and dpkg-deb")?;
        ensure!(
            Path::new(KEYRING).exists(),
            "install debian-archive-keyring, which verifies the guests' packages"
        );
        let apt = Self(tempfile::tempdir_in(parent)?);
        let mirror = mirror()?;
        let home = apt
            .0
            .path()
            .to_str()
            .filter(|home| !home.contains('"'))
            .context("apt cannot use the cache's path")?;
        for name in ["empty", "lists/partial", "archives/partial"] {
            fs::create_dir_all(apt.file(name))?;
        }
        fs::write(apt.file("status"), "")?;
        let source = |suite| format!("deb [signed-by={KEYRING}] {mirror} {suite} main\n");
        fs::write(apt.file("sources.list"), [STABLE, BACKPORTS].map(source).concat())?;

        let mut config = format!(
            r#"Dir::State "{home}"; Dir::State::status "{home}/status"; Dir::Cache "{home}";
            Dir::Etc::sourcelist "{home}/sources.list"; Dir::Etc::sourceparts "{home}/empty";
            Dir::Etc::main "{home}/status"; Dir::Etc::parts "{home}/empty";
            Dir::Etc::preferences "{home}/status"; Dir::Etc::preferencesparts "{home}/empty";
            APT::Architecture "amd64"; APT::Architectures "amd64"; APT::Install-Recommends "false";
            APT::Sandbox::User "root"; APT::Status-Fd "1"; Acquire::Languages "none"; Acquire::Retries "3";
            "#
        );
        let host = String::from_utf8_lossy(&host);
        config.extend(
            host.split_inclusive('\n').filter(|line| INHERITED.iter().any(|it| line.starts_with(it))),
        );
        fs::write(apt.file("apt.conf"), config)?;
        let updated = apt.fetch(&["update", "--error-on=any"]);
        updated
            .with_context(|| format!("cannot read Debian's package lists; {MIRROR} chooses the mirror"))?;
        Ok(apt)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env("APT_CONFIG", self.file("apt.conf"))
            .env("LC_ALL", "C")
            .current_dir(self.file("archives"));
        command
    }

    fn fetch(&self, arguments: &[&str]) -> Result<()> {
        let mut command = self.command("apt-get");
        command.args(["-qq"]).args(arguments).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut child = command.stderr(fs::File::create(self.file("errors"))?).spawn()?;
        let mut last_shown = Instant::now();
        for line in BufReader::new(child.stdout.take().expect("it is piped")).lines() {
            if let ["dlstatus", _, percent, ..] = line?.split([':', '.']).collect::<Vec<_>>()[..]
                && last_shown.elapsed() > PROGRESS_INTERVAL
            {
                say(format_args!("  downloading: {percent}%"));
                last_shown = Instant::now();
            }
        }
        ensure!(
            child.wait()?.success(),
            "{}",
            last_lines(&fs::read(self.file("errors"))?).unwrap_or_default()
        );
        Ok(())
    }

    /// Returns a field of the package's description, such as `Version`.
    pub fn field(&self, package: &str, name: &str) -> Result<String> {
        let text = String::from_utf8(output_of(self.command("apt-cache").args(["show", package]))?)?;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        Ok(value.with_context(|| format!("the mirror has no {package}"))?.into())
    }

    /// Unpacks the packages, and all that they depend on.
    pub fn unpack_with_dependencies(&self, suite: &str, packages: &[&str], into: &Path) -> Result<()> {
        self.fetch(&[&["install", "--download-only", "--target-release", suite], packages].concat())?;
        self.unpack_downloads(into)
    }

    pub fn unpack(&self, packages: &[&str], into: &Path) -> Result<()> {
        self.fetch(&[&["download"], packages].concat())?;
        self.unpack_downloads(into)
    }

    fn unpack_downloads(&self, into: &Path) -> Result<()> {
        let files = fs::read_dir(self.file("archives"))?.flatten().map(|entry| entry.path());
        let packages: Vec<_> = files.filter(|path| path.extension().is_some_and(|it| it == "deb")).collect();
        say(format_args!("  unpacking {} packages", packages.len()));
        for package in packages {
            let unpacked = output_of(Command::new("dpkg-deb").arg("--extract").args([&package, into]));
            unpacked.with_context(|| format!("cannot unpack {}", package.display()))?;
            fs::remove_file(package)?;
        }
        Ok(())
    }
}

/// Returns the host's first source that has a Debian release, and not just its security updates.
fn mirror() -> Result<String> {
    if let Some(mirror) = env::var(MIRROR).ok().filter(|mirror| !mirror.is_empty()) {
        ensure!(!mirror.contains(char::is_whitespace), "{MIRROR} must be one URL");
        return Ok(mirror);
    }
    let query = ["indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"];
    let sources = String::from_utf8(output_of(Command::new("apt-get").args(query))?)?;
    let debian = [
        "bullseye",
        "bookworm",
        STABLE,
        "forky",
        "duke",
        "sid",
        "oldstable",
        "stable",
        "testing",
        "unstable",
    ];
    let sources = sources.lines().filter_map(|line| line.split_once(' '));
    let found = sources
        .filter(|(release, _)| debian.contains(release))
        .min_by_key(|(_, url)| !url.ends_with("/debian/"));
    Ok(found
        .with_context(|| format!("this machine's apt has no Debian mirror; set {MIRROR} to the URL of one"))?
        .1
        .into())
}
