//! A recording. Users store these and attach them to public issues: add fields, change none, and put in no
//! address, instance id or host name.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use softefa_device_model::profile::Version;

pub const FORMAT_VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub format_version: u32,
    pub softefa: String,
    pub machine: Machine,
    pub peer: Option<Machine>,
    pub questions: BTreeMap<String, Reply>,
}

/// What the answers depend on, besides the card.
#[derive(Clone, Serialize, Deserialize)]
pub struct Machine {
    pub instance_type: Option<String>,
    pub cards: usize,
    pub linux: Option<Version>,
    pub efa_driver: Option<Version>,
    /// This is the major version.
    pub rdma_core: Option<u32>,
}

/// The result of one question.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    /// An answer whose name starts with `card.` is the value of that key in a profile.
    pub answers: BTreeMap<String, Value>,
    /// These depend on timing or on other programs, so they are never compared.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub measurements: BTreeMap<String, u64>,
    /// This says why the question could not be asked to its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl Reply {
    pub fn answer(&mut self, name: impl ToString, value: impl Into<Value>) {
        self.answers.insert(name.to_string(), value.into());
    }

    pub fn measure(&mut self, name: &str, value: impl TryInto<u64>) {
        self.measurements.insert(name.into(), value.try_into().unwrap_or(u64::MAX));
    }
}

impl Recording {
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u32,
        }
        let (name, mut bytes) = (path.display(), Vec::new());
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        let length = read.with_context(|| format!("cannot read {name}"))?;
        ensure!(length as u64 <= MAX_BYTES, "{name} is larger than the limit of 1 MiB");
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let is_not = || format!("{name} is not a recording");
        let Versioned { format_version } = serde_json::from_str(&text).with_context(is_not)?;
        ensure!(
            format_version == FORMAT_VERSION,
            "{name} has format {format_version}, and this softefa reads {FORMAT_VERSION}"
        );
        let recording: Self = serde_json::from_str(&text).with_context(is_not)?;
        ensure!(
            recording.answers().next().is_some(),
            "{name} is not a recording of a card: it has no answers"
        );
        Ok(recording)
    }

    pub fn answers(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.questions.values().flat_map(|reply| &reply.answers)
    }
}
