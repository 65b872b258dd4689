//! Sets nginx up as an Nchan server with one channel.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const CONFIGURATION_FILE: &str = "nginx.conf";
pub const ARGUMENTS: [&str; 6] = ["-p", ".", "-e", "stderr", "-c", CONFIGURATION_FILE];
/// Where packages put modules, seen from the folder above that of the `nginx` binary.
const MODULE_FOLDERS: [&str; 3] = ["lib/nginx/modules", "lib64/nginx/modules", "modules"];
/// Nchan creates the folder that was compiled into it, and as root gives it another owner, whatever its
/// settings say. That fails where nginx is only unpacked, and would harm an nginx that is installed. So
/// the run gets a copy of the module with a path of the same length in its own directory.
const DEBIAN_FOLDER: &[u8; 19] = b"/var/lib/nginx/body";
const OWN_FOLDER: &[u8; 19] = b"nchan-message-files";

/// Finds Nchan's module for an nginx binary.
pub fn module(nginx: &Path) -> Result<PathBuf> {
    let nginx = nginx.canonicalize()?;
    let prefix = nginx.ancestors().nth(2).unwrap_or(Path::new("/"));
    let mut candidates = MODULE_FOLDERS.iter().map(|folder| prefix.join(folder).join("ngx_nchan_module.so"));
    candidates.find(|path| path.is_file()).with_context(|| {
        format!("{} has no Nchan module; install it (`apt install libnginx-mod-nchan`)", nginx.display())
    })
}

pub fn configure(nginx: &Path, directory: &Path, address: SocketAddr) -> Result<()> {
    let mut module = std::fs::read(module(nginx)?)?;
    if let Some(start) = memchr::memmem::find(&module, DEBIAN_FOLDER) {
        module[start..][..OWN_FOLDER.len()].copy_from_slice(OWN_FOLDER);
    }
    std::fs::write(directory.join("nchan.so"), module)?;
    let text = include_str!("nginx.conf").replace("ADDRESS", &address.to_string());
    Ok(std::fs::write(directory.join(CONFIGURATION_FILE), text)?)
}
