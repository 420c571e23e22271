#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    shardmq_fuzz::peers::run(bytes);
});
