//! Debian 13's packages, through an apt that has its own state and installs nothing.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use softefa_os::stderr::say;
use tempfile::TempDir;

use super::mirror::{self, KEYRING};
use super::{Arch, last_lines, output_of};

pub const STABLE: &str = "trixie";
pub const BACKPORTS: &str = "trixie-backports";
/// The keys in the keyring of this release sign [`STABLE`] too, and those of the release before sign this one.
const OLDSTABLE: &str = "bookworm";
/// These settings of the host's apt say how it reaches its mirror. Its hooks and sources are left out.
const INHERITED: [&str; 4] = ["Acquire::http", "Acquire::Check-", "Acquire::Force", "Acquire::Retries"];
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);

pub struct Apt(TempDir);

impl Apt {
    /// Keeps its files under `parent` until it is dropped. A package is for the first architecture, unless its name gives another.
    pub fn new(parent: &Path, architectures: &[Arch]) -> Result<Self> {
        let apt = Self::configured(parent, architectures)?;
        let url = mirror::url(apt.0.path())?;
        let keyring = mirror::keyring(apt.0.path())?;
        let updated = apt.update(&url, &[STABLE, BACKPORTS], &keyring).or_else(|error| {
            // An older Ubuntu has Debian's keys only up to its own day.
            apt.update(&url, &[OLDSTABLE], &keyring).or(Err(error))?;
            apt.unpack(&[mirror::KEYRING_PACKAGE], &apt.file("keys"))?;
            apt.update(&url, &[STABLE, BACKPORTS], &apt.file("keys").join(KEYRING))
        });
        updated.with_context(|| {
            format!("cannot read Debian's package lists from {url}; {} chooses the mirror", mirror::VARIABLE)
        })?;
        Ok(apt)
    }

    fn update(&self, url: &str, suites: &[&str], keyring: &Path) -> Result<()> {
        let source = |suite| {
            format!(
                "deb [signed-by={}] {url} {suite} main\n",
                keyring.display().to_string().replace(' ', "%20")
            )
        };
        fs::write(self.file("sources.list"), suites.iter().map(source).collect::<String>())?;
        self.fetch(&["update", "--error-on=any"])
    }

    fn configured(parent: &Path, architectures: &[Arch]) -> Result<Self> {
        let host = output_of(Command::new("apt-config").arg("dump"))
            .context("guests are made with apt and dpkg-deb")?;
        let apt = Self(tempfile::tempdir_in(parent)?);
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
        let names: Vec<_> = architectures.iter().map(|it| it.in_debian()).collect();
        let (first, all) = (names[0], names.join(","));
        let mut config = format!(
            r#"Dir::State "{home}"; Dir::State::status "{home}/status"; Dir::Cache "{home}";
            Dir::Etc::sourcelist "{home}/sources.list"; Dir::Etc::sourceparts "{home}/empty";
            Dir::Etc::main "{home}/status"; Dir::Etc::parts "{home}/empty";
            Dir::Etc::preferences "{home}/status"; Dir::Etc::preferencesparts "{home}/empty";
            APT::Architecture "{first}"; APT::Architectures "{all}"; APT::Install-Recommends "false";
            APT::Sandbox::User "root"; APT::Status-Fd "1"; Acquire::Languages "none"; Acquire::Retries "3";
            "#
        );
        let host = String::from_utf8_lossy(&host);
        config.extend(
            host.split_inclusive('\n').filter(|line| INHERITED.iter().any(|it| line.starts_with(it))),
        );
        fs::write(apt.file("apt.conf"), config)?;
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
