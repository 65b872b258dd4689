//! Finds the issuers of a certificate, for a server that is given its own certificate alone.

use rustls::pki_types::CertificateDer;

/// The DER tag of a certificate's version, which those of version 1 leave out.
const VERSION_TAG: u8 = 0xa0;

/// Adds the issuers of the chain's certificates that are among `authorities`, nearest first. Roots
/// are left out, since a client trusts only its own copy of one.
///
/// No signature is checked. If two authorities share a name both are sent, and the client chooses.
pub fn complete(chain: &mut Vec<CertificateDer<'static>>, mut authorities: Vec<CertificateDer<'static>>) {
    let mut next = 0;
    while let Some(certificate) = chain.get(next).cloned() {
        let Some(Names { issuer, .. }) = Names::of(&certificate) else { return };
        chain.extend(authorities.extract_if(.., |authority| {
            Names::of(authority).is_some_and(|names| names.subject == issuer && names.issuer != issuer)
        }));
        next += 1;
    }
}

/// The two names in a certificate, still encoded. rustls does not give them for version 1.
struct Names<'a> {
    issuer: &'a [u8],
    subject: &'a [u8],
}

impl<'a> Names<'a> {
    fn of(mut certificate: &'a [u8]) -> Option<Self> {
        let mut fields = take_element(&mut take_element(&mut certificate)?)?;
        if fields.first() == Some(&VERSION_TAG) {
            take_element(&mut fields)?;
        }
        let [_serial, _algorithm, issuer, _validity, subject] = [(); 5].map(|()| take_element(&mut fields));
        Some(Self { issuer: issuer?, subject: subject? })
    }
}

/// Removes the first DER element from `bytes`, and returns its content.
fn take_element<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let &[_tag, first] = bytes.split_off(..2)? else { return None };
    let length = match first {
        0..0x80 => usize::from(first),
        // The low bits count the bytes that hold the length.
        _ => {
            let digits = bytes.split_off(..usize::from(first & 0x7f))?;
            digits.iter().fold(0, |length, &digit| length << 8 | usize::from(digit))
        }
    };
    bytes.split_off(..length)
}
