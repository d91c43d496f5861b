//! Gives each target a fixed series of pseudo-random inputs, and any that are saved in `fuzz/finds/TARGET`.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

macro_rules! targets {
    ($($name:ident: $inputs:literal,)*) => {$(
        #[test]
        fn $name() {
            survives(stringify!($name), softefa_fuzz::$name::run, $inputs);
        }
    )*};
}

// Each target gets as many inputs as take a fraction of a second.
targets! {
    admin_queue: 1000,
    fault_rules: 10_000,
    hub_messages: 300,
    link_messages: 500,
    netlink: 2000,
    packets: 2000,
    rings: 500,
    uverbs: 300,
    work_queues: 2000,
}

fn survives(name: &str, target: fn(&[u8]), inputs: u64) {
    let finds = Path::new(env!("CARGO_MANIFEST_DIR")).join("finds").join(name);
    for find in fs::read_dir(finds).into_iter().flatten().map(|entry| entry.unwrap().path()) {
        assert!(catch_unwind(|| target(&fs::read(&find).unwrap())).is_ok(), "on {}", find.display());
    }
    for seed in 0..inputs {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes: Vec<_> = (0..random.usize(..2048)).map(|_| random.u8(..)).collect();
        assert!(catch_unwind(|| target(&bytes)).is_ok(), "on the input with seed {seed}");
    }
}
