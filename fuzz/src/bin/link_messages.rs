#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| softefa_fuzz::link_messages::run(bytes));
