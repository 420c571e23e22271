//! TLS, with and without a client certificate.

use std::fs;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use shardmq::client::{Connection, ConnectionFactory, Error, Message, Queue, Tls};

use super::scene::assert_fails;
use crate::support::Broker;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    /// Gives the certificate and its key, as PEM.
    fn issue(&self, name: &str) -> Result<(String, String)> {
        let (mut params, key) = (CertificateParams::new([name.into()])?, KeyPair::generate()?);
        params.distinguished_name.push(DnType::CommonName, name);
        Ok((params.signed_by(&key, &self.0)?.pem(), key.serialize_pem()))
    }
}

#[tokio::test]
async fn both_ends_check_certificates() -> Result<()> {
    let (authority, stranger, folder) = (Authority::new()?, Authority::new()?, tempfile::tempdir()?);
    let save = |name: &str, pem: &str| {
        let path = folder.path().join(name);
        fs::write(&path, pem).map(|()| path.display().to_string())
    };
    let (ca, (cert, key)) = (save("ca", &authority.0.pem())?, authority.issue("127.0.0.1")?);
    let (cert, key) = (save("cert", &cert)?, save("key", &key)?);
    let flags = ["--tls-listen", "127.0.0.1:0", "--tls-cert", &cert, "--tls-key", &key, "--tls-client-ca", &ca];
    let broker = Broker::start(1, &flags);
    let address = broker.tls_address();

    let (cert, key) = authority.issue("guest")?;
    let files = format!("cacertfile={ca}&certfile={}&keyfile={}", save("own", &cert)?, save("own-key", &key)?);
    let channel =
        Connection::open(&format!("amqps://{address}?auth_mechanism=external&{files}")).await?.channel().await?;
    let (queue, body) = (channel.declare_queue(Queue::temporary()).await?.name, vec![7; 1_000_000]);
    channel.publish_confirmed(Message::to_queue(&queue, &body)).await?;
    assert!(channel.get(&queue).await?.unwrap().body() == body);

    let plain = ConnectionFactory::from_url(&format!("amqp://{address}"))?;
    let trusting = Tls::new().authorities(authority.0.pem());
    let with = |tls: &Tls| plain.clone().tls(tls.clone());
    with(&trusting).connect().await?.close().await?;
    assert_fails!(with(&trusting).host("localhost").connect().await, Error::Connect { .. });
    assert_fails!(with(&Tls::new().authorities(stranger.0.pem())).connect().await, Error::Connect { .. });
    assert_fails!(with(&Tls::new().authorities("not PEM")).connect().await, Error::Invalid(_));
    assert!(with(&trusting).login_with_certificate().connect().await.is_err());
    let (cert, key) = stranger.issue("guest")?;
    assert!(with(&trusting.client_certificate(cert, key)).login_with_certificate().connect().await.is_err());
    assert!(plain.connect().await.is_err());
    Ok(())
}
