//! Injects faults into the fabric.
//!
//! The hub keeps the rules, and publishes them as a `table`. Each process has an `injector`, which
//! applies them to its own packets, requests and admin commands.

mod card;
mod injector;
mod parse;
mod rule;
mod shared;
mod table;

pub(crate) use self::injector::Injector;
pub use self::parse::BadRule;
pub use self::rule::{ListedRule, Rule};
pub use self::shared::are_receives_watched;
pub(crate) use self::shared::{OnStart, SharedRules, watch_receives};
pub use self::table::{ActiveRule, Location, Published, RuleStats, SecurityGroup, Table};

pub const MAX_RULES: usize = 256;
pub use self::card::CardRules;
pub use self::rule::Incident;
