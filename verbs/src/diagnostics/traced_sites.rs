//! Tells a trace from where in the program each command and request comes.

use rustc_hash::FxHashMap;
use softefa_fabric::telemetry::trace::{Detail, Tracer, What};
use softefa_fabric::telemetry::{CallKind, fingerprint};

use super::backtrace::Backtrace;

/// Unwinding the stack takes far longer than a post, so later posts get no site.
const MAX_POSTS: u32 = 50_000;

#[derive(Default)]
pub(super) struct TracedSites {
    /// Maps the hash of a backtrace to its site.
    known: FxHashMap<u64, u64>,
    posts: u32,
}

impl TracedSites {
    /// Returns the caller's site, or zero.
    pub fn here(&mut self, tracer: &Tracer, call_kind: CallKind) -> u64 {
        let is_post = matches!(call_kind, CallKind::Posted);
        if tracer.detail < Detail::Sites || is_post && self.posts == MAX_POSTS {
            return 0;
        }
        self.posts += u32::from(is_post);
        let trace = Backtrace::here();
        *self.known.entry(fingerprint(&trace)).or_insert_with(|| {
            let site = trace.fingerprint_of_whole_stack();
            tracer.record(What::Site(site, trace.site(call_kind)));
            site
        })
    }
}
