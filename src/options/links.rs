//! The options with which `serve` joins the fabrics of other hosts.

use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use softefa_fabric::topology::MAX_HOSTS;
use softefa_hub::{Links, SharedKey};

#[derive(Args)]
#[command(next_help_heading = "Several hosts")]
#[command(group(ArgGroup::new("links").multiple(true).requires("key_file")))]
pub struct LinkOptions {
    /// Accept links from other hosts on this HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = address, group = "links")]
    listen: Option<String>,

    /// Link with the hosts that listen there; a name may stand for several, and this host may be among them
    #[arg(long, value_name = "ADDR", value_parser = address, group = "links")]
    #[arg(num_args = 1.., value_delimiter = ',')]
    peer: Vec<String>,

    /// The secret that all hosts share, such as from `head -c 32 /dev/urandom | base64`
    #[arg(long, value_name = "FILE", requires = "links")]
    key_file: Option<PathBuf>,
}

pub fn address(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let is_valid = text.rsplit_once(':').is_some_and(|(host, port)| {
        let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
        !host.is_empty()
            && !host.contains('/')
            && !is_bare_ipv6
            && port.parse().is_ok_and(|port: u16| port > 0)
    });
    if !is_valid {
        return Err("give a host and a port, such as 10.0.0.1:7471, gpu1:7471 or [::]:7471");
    }
    Ok(text.into())
}

pub fn listen(address: &String) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

impl LinkOptions {
    pub fn open(&self) -> Result<Option<Links>> {
        let Some(path) = &self.key_file else { return Ok(None) };
        let key =
            SharedKey::read(path).with_context(|| format!("cannot use {} as the key", path.display()))?;
        ensure!(self.peer.len() <= MAX_HOSTS, "a fabric has room for {MAX_HOSTS} hosts");
        let mut peers = self.peer.clone();
        peers.sort();
        peers.dedup();
        Ok(Some(Links {
            listener: self.listen.as_ref().map(listen).transpose()?,
            peers,
            key,
            is_quiet: false,
        }))
    }
}
