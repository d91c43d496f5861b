//! The Python package and its pytest plugin, from the wheel. The cases themselves are in `tests/python`.

use crate::stack::Stack;
use crate::{Suite, Tier, install, sandbox};

pub fn add(suite: &mut Suite) {
    for (tier, pytest) in [(Tier::Quick, "newest"), (Tier::Full, "system")] {
        suite.add(tier, Stack::Host, &format!("python::under_the_{pytest}_pytest"), move || {
            install::make_packages();
            let compile = |source| {
                format!(
                    "gcc -DRDMA_CORE={} {source} scenarios/endpoint.c -libverbs -lefa",
                    Stack::Host.rdma_core()
                )
            };
            let bugs = sandbox::build(Stack::Host, "python-bugs", &compile("bugs.c"));
            let outcome =
                sandbox::script(Stack::Host, &format!("install/plugin.sh {pytest} {bugs}")).succeeded();
            assert!(!outcome.printed(" passed").stdout.contains("skipped"));
        });
    }
}
