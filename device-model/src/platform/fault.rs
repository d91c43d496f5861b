//! What fault rules can do to a card as a whole, and to its dealings with the driver.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Errno;

/// This is `ADMIN_CMD_TIMEOUT_US` in `efa_com.c`, which holds unless the card announces another.
pub const DRIVERS_ADMIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Each condition includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Condition {
    #[default]
    Working,
    /// The card does no DMA, and neither sends packets nor acknowledges any.
    Silent,
    /// Reads of its registers and its configuration space give all ones.
    AllOnes,
    /// The kernel has been told that it is gone.
    Removed,
}

/// What happens to an admin completion, or to an interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mishap {
    Lost,
    Late(Duration),
    Repeated,
    /// A completion gets the wrong id and checksum, and an interrupt the wrong vector.
    Malformed,
}

/// What fault rules do to one command.
#[derive(Clone, Copy, Debug, Default)]
pub struct AdminFault {
    pub stall: Duration,
    pub fail: Option<Errno>,
    pub completion: Option<Mishap>,
}
