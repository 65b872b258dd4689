//! Lets the targets be checked without cargo-fuzz, which is what sets `fuzzing` otherwise.

fn main() {
    println!("cargo::rustc-cfg=fuzzing");
}
