//! TLS towards the upstream. The files are read for each attempt to connect, so renewed ones are picked up.

use std::path::PathBuf;

use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::tls::{provider, read_certificates};

#[derive(Clone, Default)]
pub struct TlsFiles {
    /// With none, the system's authorities are trusted.
    pub authority: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl TlsFiles {
    pub fn any(&self) -> bool {
        self.authority.is_some() || self.certificate.is_some() || self.key.is_some()
    }

    pub fn load(&self) -> Result<ClientConfig, String> {
        let mut roots = RootCertStore::empty();
        match &self.authority {
            Some(path) => {
                for certificate in read_certificates("upstream-ca-cert-file", path)? {
                    roots.add(certificate).map_err(|error| format!("upstream-ca-cert-file: {error}"))?;
                }
            }
            None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
        }
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_root_certificates(roots);
        match (&self.certificate, &self.key) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (Some(certificate), Some(key)) => {
                let chain = read_certificates("upstream-cert-file", certificate)?;
                let key = PrivateKeyDer::from_pem_file(key)
                    .map_err(|error| format!("upstream-key-file {}: {error}", key.display()))?;
                builder
                    .with_client_auth_cert(chain, key)
                    .map_err(|error| format!("upstream-cert-file and upstream-key-file: {error}"))
            }
            _ => Err("upstream-cert-file and upstream-key-file must be given together".into()),
        }
    }
}
