//! TLS towards clients and towards upstreams.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::files::Files;

pub(crate) fn acceptor(chain: &Path, key: &Path, files: &mut Files) -> Result<TlsAcceptor> {
    let certificates = certificates(chain, files)?;
    // The parser's own error may quote a line of the key.
    let private_key = PrivateKeyDer::from_pem_slice(files.read(key)?.as_bytes())
        .ok()
        .with_context(|| format!("{} holds no unencrypted PEM private key", key.display()))?;
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, private_key)
        .with_context(|| format!("cannot use {} with {}", key.display(), chain.display()))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}

/// Trusts the authorities in `ca_file`, or else the system's.
pub(crate) fn client_config(ca_file: Option<&Path>, files: &mut Files) -> Result<ClientConfig> {
    static SYSTEM: LazyLock<Vec<CertificateDer>> =
        LazyLock::new(|| rustls_native_certs::load_native_certs().certs);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(path) => certificates(path, files)?,
        None => SYSTEM.clone(),
    });
    ensure!(
        !roots.is_empty(),
        "no certificate authority to trust: install ca-certificates, or name one in `ca_file`"
    );
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(config.with_root_certificates(roots).with_no_client_auth())
}

fn certificates(path: &Path, files: &mut Files) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(files.read(path)?.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .with_context(|| format!("{} holds no PEM certificate", path.display()))
}
