//! `--require-traffic` and `--require`.

use std::fmt;
use std::str::FromStr;

use clap::Args;
use softefa_os::quantity;
use softefa_os::spelling::unknown_word;

#[derive(Args, Clone, Default)]
pub struct DemandOptions {
    /// Fail unless a card carried data
    #[arg(long)]
    pub require_traffic: bool,

    /// Fail without such traffic between different cards: read, write, gpudirect, every-node, every-card or
    /// bytes=SIZE
    #[arg(long, value_name = "WHAT", value_delimiter = ',', value_parser = Demand::from_str)]
    pub require: Vec<Demand>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    Read,
    Write,
    GpuDirect,
    EveryNode,
    EveryCard,
    Bytes(u64),
}

const WORDS: [(&str, Demand); 5] = [
    ("read", Demand::Read),
    ("write", Demand::Write),
    ("gpudirect", Demand::GpuDirect),
    ("every-node", Demand::EveryNode),
    ("every-card", Demand::EveryCard),
];

impl FromStr for Demand {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (word, value) = text.split_once('=').unwrap_or((text, ""));
        let word = word.trim().to_ascii_lowercase().replace('_', "-");
        if word == "bytes" {
            let size = quantity::size(value, 1).filter(|&bytes| bytes > 0).map(Self::Bytes);
            return size
                .ok_or_else(|| "give a size above zero, as in bytes=4096, bytes=64K or bytes=1.5GiB".into());
        }
        match WORDS.iter().find(|(known, _)| *known == word) {
            Some(_) if text.contains('=') => Err(format!("`{word}` takes no value")),
            Some(&(_, demand)) => Ok(demand),
            None => {
                let known: Vec<_> = WORDS.iter().map(|(known, _)| *known).chain(["bytes=SIZE"]).collect();
                Err(unknown_word("demand", text.trim(), &known))
            }
        }
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, WORDS.iter().find(|(_, demand)| demand == self)) {
            (Self::Bytes(bytes), _) => write!(f, "bytes={bytes}"),
            (_, word) => f.write_str(word.expect("every other demand has a word").0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demands_are_read_as_people_type_them() {
        for text in ["bytes=1536", "bytes=1.5k", " BYTES = 1.5 KiB ", "bytes=1.5KB", "bytes=1_536"] {
            assert_eq!(text.parse(), Ok(Demand::Bytes(1536)), "{text}");
        }
        assert_eq!(" Every_Node".parse(), Ok(Demand::EveryNode));
        for text in ["bytes", "bytes=0", "bytes=-1", "bytes=lots", "bytes=99999999T", "read=1", ""] {
            assert!(text.parse::<Demand>().is_err(), "{text}");
        }
    }
}
