//! Certificates for mutual TLS.
//!
//! A process has one identity, as it has one set of cloud credentials. Every port that it opens and
//! every connection to another dredge takes it from here, so none can be left unencrypted by oversight.

use super::{ANSWER_WITHIN, root_cause};
use crate::{Error, Kind, Result, fail};
use std::path::Path;
use std::sync::OnceLock;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};

static OWN: OnceLock<Tls> = OnceLock::new();

#[derive(Clone)]
pub struct Tls {
    authority: Certificate,
    identity: Option<Identity>,
    /// What a server's certificate must name, if not the host that was dialled.
    name: Option<String>,
}

/// Reads a PEM file that must hold a `section`.
fn read_pem(file: &Path, section: &str) -> Result<Vec<u8>> {
    let unreadable = |error| Error::new(Kind::Request, format!("cannot read {}: {error}", file.display()));
    let bytes = std::fs::read(file).map_err(unreadable)?;
    let text = String::from_utf8_lossy(&bytes);
    if text.contains("ENCRYPTED") && section == "PRIVATE KEY" {
        fail!(Request, "{} has a passphrase; `openssl pkey` writes the key without one", file.display());
    } else if !text.contains(&format!("{section}-----")) {
        fail!(Request, "{} holds no {} in PEM format", file.display(), section.to_lowercase());
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn unusable(error: tonic::transport::Error) -> Error {
    let advice = "the key must be the certificate's, and the certificate X.509 version 3";
    Error::new(Kind::Request, format!("cannot use the TLS files: {}; {advice}", root_cause(&error)))
}

impl Tls {
    /// `identity` is a certificate, with its chain, and its key.
    pub fn load(authority: &Path, identity: Option<(&Path, &Path)>, name: Option<String>) -> Result<Self> {
        let pair = |(certificate, key)| -> Result<Identity> {
            Ok(Identity::from_pem(read_pem(certificate, "CERTIFICATE")?, read_pem(key, "PRIVATE KEY")?))
        };
        let authority = Certificate::from_pem(read_pem(authority, "CERTIFICATE")?);
        let tls = Self { authority, identity: identity.map(pair).transpose()?, name };
        // Files that do not go together are refused now, not at the first connection.
        tls.identity.as_ref().map(|_| tls.server()).transpose()?;
        Ok(tls)
    }

    /// Makes these the certificates of the process.
    pub fn adopt(self) {
        OWN.get_or_init(|| self);
    }

    pub(super) fn own() -> Option<&'static Self> {
        OWN.get()
    }

    pub(super) fn server(&self) -> Result<Server> {
        let identity = self.identity.clone().ok_or_else(|| Error::internal("a server has no certificate"))?;
        let config = ServerTlsConfig::new().identity(identity).client_ca_root(self.authority.clone());
        Server::builder().tls_config(config.timeout(ANSWER_WITHIN)).map_err(unusable)
    }

    pub(super) fn secure(&self, endpoint: Endpoint) -> Result<Endpoint> {
        let config = ClientTlsConfig::new().ca_certificate(self.authority.clone()).timeout(ANSWER_WITHIN);
        let config = self.identity.clone().into_iter().fold(config, ClientTlsConfig::identity);
        let config = self.name.iter().fold(config, ClientTlsConfig::domain_name);
        endpoint.tls_config(config).map_err(|error| {
            Error::new(Kind::Request, format!("cannot use TLS with this host or --tls-name: {}", root_cause(&error)))
        })
    }
}
