//! Any text loads or is refused, and CRLF line ends change neither the verdict nor a value.
#![no_main]

use fanwire::internals::settings_from_text;

/// Every setting with its value, or the error.
fn load(text: &[u8]) -> Result<Vec<(String, Vec<u8>)>, String> {
    let loaded = settings_from_text(text).map_err(|error| error.to_string())?;
    loaded.ignored_summary();
    loaded.settings.maxmemory_clients_bytes();
    // The fuzzer must not choose a file to read.
    if loaded.settings.aclfile.is_none() {
        loaded.settings.load_users().map_err(|error| error.to_string())?;
    }
    Ok(loaded.settings.get(&[b"*"]))
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let outcome = load(text);
    if !text.contains(&b'\r') {
        let lines: Vec<&[u8]> = text.split(|&byte| byte == b'\n').collect();
        assert_eq!(outcome, load(&lines.join(&b"\r\n"[..])));
    }
});
