//! Decides how long a packet may wait to be [overtaken](Overtaking).
//!
//! The wait must be long if a program paces its sends, or else the clock would decide their order. It must be
//! short if a program waits for each packet. So it starts long, halves whenever it runs out, and grows back
//! slowly enough to cost little time.

use std::time::Duration;

use crate::objects::Path;
use crate::platform::{Overtaking, UnackedId};

const LONGEST_WAIT: Duration = Duration::from_millis(40);
/// The wait grows by this fraction of the time that passes.
const GROWTH_DIVISOR: u32 = 8;

struct Waiting {
    path: Path,
    packets_left: u8,
    ends_at: Duration,
    /// This is set if it is a retransmission that waits.
    lost: Option<UnackedId>,
}

#[derive(Default)]
pub(super) struct Overtaken {
    waiting: Vec<Waiting>,
    /// The wait is this much shorter than [`LONGEST_WAIT`].
    cut: Duration,
    updated_at: Duration,
}

impl Overtaken {
    /// Notes an attempt to send a packet, and lengthens its wait. It calls `is_due` with each lost packet that
    /// has now been overtaken often enough.
    pub fn note_attempt(
        &mut self,
        now: Duration,
        path: Path,
        overtaking: &mut Overtaking,
        lost: Option<UnackedId>,
        mut is_due: impl FnMut(UnackedId),
    ) {
        self.cut = self.cut.saturating_sub(now.saturating_sub(self.updated_at) / GROWTH_DIVISOR);
        self.updated_at = now;
        if self.waiting.extract_if(.., |it| it.ends_at <= now).count() > 0 {
            self.cut += (LONGEST_WAIT - self.cut) / 2;
        }
        if overtaking.is_first_attempt {
            let has_waited_enough = |it: &mut Waiting| {
                it.packets_left -= u8::from(it.path == path);
                it.packets_left == 0
            };
            self.waiting.extract_if(.., has_waited_enough).filter_map(|it| it.lost).for_each(&mut is_due);
        }
        if overtaking.packets > 0 {
            overtaking.longest_wait = overtaking.longest_wait.max(LONGEST_WAIT - self.cut);
            let ends_at = now + overtaking.longest_wait;
            self.waiting.push(Waiting { path, packets_left: overtaking.packets, ends_at, lost });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}
