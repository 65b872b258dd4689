//! The `fanwire` broker.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    fanwire::cli::run(std::env::args_os().skip(1))
}
