//! The state of each object on a card. No file here names `Card`.

mod ah;
pub mod arbitrary;
mod config;
mod cq;
mod cq_overflow;
mod flows;
mod mr;
mod numbering;
mod page_list;
mod qp;
mod request;
mod rnr;
mod table;
mod wqe;

pub(crate) use self::ah::AddressHandles;
pub use self::config::{CqConfig, MrConfig, QpAttributes, QpChange, QpConfig, QueueType, WorkQueue};
pub(crate) use self::cq::{BLANK_CQE, CompletionQueue};
pub use self::cq_overflow::Polled;
pub(crate) use self::flows::Flows;
pub(crate) use self::mr::{BlockOrder, Mr, MrTable, Sge, View, total_length};
pub use self::numbering::Numbering;
pub use self::page_list::Layout;
pub(crate) use self::page_list::{PageList, PageSpan};
pub(crate) use self::qp::{AttachedCounter, QueuePair, Receive, RnrFailure};
pub(crate) use self::request::{Path, Request, Watch};
pub(crate) use self::rnr::{QpFlow, RnrQueue, RnrRetry};
pub(crate) use self::table::Table;
pub(crate) use self::wqe::{LocalData, WqeInfo, check_control_bits};
