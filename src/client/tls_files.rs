//! Certificates and keys that rustls cannot use, and the `openssl` commands that convert them.

use std::fmt::Display;

use rustls::pki_types::{PrivateKeyDer, pem::PemObject};

/// This stands for the key's file in a command, where its name is not known.
pub(crate) const SOME_KEY_FILE: &str = "KEY.pem";

/// `file` is where the text comes from.
pub(crate) fn parse_private_key(pem: &[u8], file: &str) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(pem).map_err(|error| {
        let text = String::from_utf8_lossy(pem);
        if !text.contains("BEGIN ENCRYPTED PRIVATE KEY") && !text.contains("Proc-Type: 4,ENCRYPTED") {
            return error.to_string();
        }
        let (file, plain) = (quoted(file), quoted(&format!("{file}.plain")));
        format!(
            "it is encrypted\nhelp: `openssl pkey -in {file} -out {plain}` writes a decrypted copy to use in its place"
        )
    })
}

/// rustls shows this cause only as text.
pub(crate) fn is_version_1(error: &impl Display) -> bool {
    error.to_string().contains("UnsupportedCertVersion")
}

/// Says how to get a version 3 certificate for the key in `key_file`.
pub(crate) fn version_1_help(key_file: &str) -> String {
    format!(
        "`openssl req -new -key {} -subj /CN=NAME -addext subjectAltName=DNS:NAME | openssl x509 -req -copy_extensions \
         copy -CA CA.pem -CAkey CA-KEY.pem -days 365 -out NEW.pem` issues a version 3 certificate. NAME is the broker's \
         host or the client's user, and an address takes IP: in place of DNS:",
        quoted(key_file)
    )
}

/// Describes a TLS error. If a version 1 certificate has caused it, that is said plainly and with the remedy.
pub(crate) fn explain(error: &impl Display, key_file: &str) -> String {
    if !is_version_1(error) {
        return error.to_string();
    }
    format!("the certificate is of X.509 version 1, which cannot be verified\nhelp: {}", version_1_help(key_file))
}

/// Makes the text one word for a shell.
fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|it| it.is_ascii_alphanumeric() || "/._-".contains(it));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
