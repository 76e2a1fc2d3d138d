//! The installation's CA, and the certificates that it signs.

use std::time::Duration;

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use slipway_core::time::{Timestamp, elapsed};

use super::secrets::{Content, Secrets};

const SECRET: &str = "slipway-ca";
const LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// For clients whose clock is behind.
const BACKDATING: Duration = Duration::from_secs(3600);

pub struct Authority {
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

fn parameters(name: &str, hosts: &[String], lifetime: Duration) -> anyhow::Result<CertificateParams> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + elapsed(Timestamp::UNIX_EPOCH, Timestamp::now());
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    (parameters.not_before, parameters.not_after) = (now - BACKDATING, now + lifetime);
    // rcgen's own follows from the key, which a renewed CA keeps. The high bit would make it negative.
    parameters.serial_number = Some((rand::random::<u64>() >> 1).into());
    Ok(parameters)
}

impl Authority {
    /// A renewed CA keeps its key and its name, so that those who have the old certificate go on trusting what it signs.
    pub async fn keep(secrets: &Secrets) -> anyhow::Result<Authority> {
        let stored = secrets.read_own(SECRET).await?;
        let key = match stored.as_ref().and_then(|stored| stored.text("tls.key")) {
            Some(pem) => KeyPair::from_pem(&pem)
                .with_context(|| format!("the key in the Secret {SECRET} is damaged"))?,
            None => KeyPair::generate()?,
        };
        let mut own = parameters(SECRET, &[], LIFETIME)?;
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];

        let is_sound =
            stored.as_ref().is_some_and(|stored| !stored.is_due() && stored.text("tls.key").is_some());
        let certificate = match stored.as_ref().and_then(|stored| stored.text("tls.crt")) {
            Some(certificate) if is_sound => certificate,
            Some(_) | None => {
                let certificate = own.self_signed(&key)?.pem();
                let data = vec![("tls.crt", certificate.clone()), ("tls.key", key.serialize_pem())];
                secrets
                    .write(
                        SECRET,
                        stored,
                        Content { data, subject: SECRET.to_owned(), lifetime: Some(LIFETIME) },
                    )
                    .await?;
                certificate
            }
        };
        Ok(Authority { certificate, issuer: Issuer::new(own, key) })
    }

    pub async fn keep_certificate(
        &self,
        secrets: &Secrets,
        name: &str,
        hosts: &[String],
        lifetime: Duration,
    ) -> anyhow::Result<()> {
        let (stored, subject) = (secrets.read_own(name).await?, hosts.join(","));
        if let Some(stored) = &stored
            && !stored.is_due()
            && stored.subject() == subject
            && stored.text("ca.crt").as_ref() == Some(&self.certificate)
        {
            return Ok(());
        }
        let (key, mut own) = (KeyPair::generate()?, parameters(name, hosts, lifetime)?);
        own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        own.use_authority_key_identifier_extension = true;
        let data = vec![
            ("ca.crt", self.certificate.clone()),
            ("tls.crt", own.signed_by(&key, &self.issuer)?.pem()),
            ("tls.key", key.serialize_pem()),
        ];
        secrets.write(name, stored, Content { data, subject, lifetime: Some(lifetime) }).await
    }
}
