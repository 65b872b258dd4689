//! A NATS server that wants credentials or TLS, or allows only some subjects.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use nkeys::KeyPair;
use tempfile::NamedTempFile;

use crate::backbone::url;
use crate::node::{self, assert_error, subscriber};
use crate::scenarios::{is_let_in, is_shut_out};
use crate::support::Authority;
use crate::support::peers::{Peer, nats_server};

fn nats_with(config: &str) -> Peer {
    Peer::start(nats_server(), "Server is ready", |port, folder| {
        let file = folder.join("nats.conf");
        std::fs::write(&file, format!("listen: 127.0.0.1:{port}\n{config}\n")).unwrap();
        vec!["--config".into(), file.into()]
    })
}

/// A server with the one user `relay`, and that user's URL.
fn nats_allowing(subjects: &str) -> (Peer, String) {
    let permissions = format!("{{publish: [{subjects}], subscribe: [{subjects}]}}");
    let server = nats_with(&format!(
        "authorization {{users: [{{user: relay, password: secret, permissions: {permissions}}}]}}"
    ));
    let url = format!("nats://relay:secret@{}", server.addr());
    (server, url)
}

fn file_with(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

fn credentials_flag(file: &NamedTempFile) -> [&str; 2] {
    ["--upstream-credentials-file", file.path().to_str().unwrap()]
}

/// `claims` are the members of the token's `nats` object.
fn jwt(issuer: &KeyPair, subject: &KeyPair, claims: &str) -> String {
    let (iss, sub) = (issuer.public_key(), subject.public_key());
    let body = format!(r#"{{"iat":1,"iss":"{iss}","sub":"{sub}","nats":{{"version":2,{claims}}}}}"#);
    let signed = [r#"{"typ":"JWT","alg":"ed25519-nkey"}"#, &body]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part))
        .join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn uses_a_password_or_a_token() {
    let upstream = Peer::nats(&["--user", "relay", "--pass", "secret/1"]);
    is_let_in(&format!("nats://relay:secret%2F1@{}", upstream.addr()), &[]);
    is_shut_out(&format!("nats://relay:secret@{}", upstream.addr()), &[], "authorization violation");
    let upstream = Peer::nats(&["--auth", "secret"]);
    is_let_in(&format!("nats://secret@{}", upstream.addr()), &[]);
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn uses_an_nkey_seed() {
    let user = KeyPair::new_user();
    let upstream = nats_with(&format!("authorization {{users: [{{nkey: {}}}]}}", user.public_key()));
    let [right, wrong] =
        [user, KeyPair::new_user()].map(|key| file_with(&format!("{}\n", key.seed().unwrap())));
    is_let_in(&url("nats", &upstream), &credentials_flag(&right));
    is_shut_out(&url("nats", &upstream), &credentials_flag(&wrong), "authorization violation");
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn uses_a_creds_file() {
    let (operator, account, user) = (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_user());
    let unlimited = r#""subs":-1,"data":-1,"payload":-1"#;
    let account_claims = format!(r#""type":"account","limits":{{{unlimited},"conn":-1,"wildcards":true}}"#);
    let upstream = nats_with(&format!(
        "operator: {}\nresolver: MEMORY\nresolver_preload: {{{}: {}}}",
        jwt(&operator, &operator, r#""type":"operator""#),
        account.public_key(),
        jwt(&operator, &account, &account_claims),
    ));
    let creds = file_with(&format!(
        "-----BEGIN NATS USER JWT-----\n{}\n------END NATS USER JWT------\n\n\
             -----BEGIN USER NKEY SEED-----\n{}\n------END USER NKEY SEED------\n",
        jwt(&account, &user, &format!(r#""type":"user",{unlimited}"#)),
        user.seed().unwrap(),
    ));
    is_let_in(&url("nats", &upstream), &credentials_flag(&creds));
    is_shut_out(&url("nats", &upstream), &[], "authorization violation");
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn uses_tls() {
    let authority = Authority::generate();
    let (server, own) = (authority.issue("upstream"), authority.issue("node"));
    let upstream = Peer::nats(&[
        "--tlsverify",
        "--tlscert",
        &server.cert_file,
        "--tlskey",
        &server.key_file,
        "--tlscacert",
        &server.ca_cert_file,
    ]);
    let trust = ["--upstream-ca-cert-file", &own.ca_cert_file];
    let files = [&trust[..], &["--upstream-cert-file", &own.cert_file, "--upstream-key-file", &own.key_file]]
        .concat();
    is_let_in(&url("tls", &upstream), &files);
    is_let_in(&url("nats", &upstream), &files);
    is_shut_out(&url("tls", &upstream), &[], "certificate");
    // A server that offers no TLS is not sent the password in the clear.
    let plain = Peer::nats(&["--auth", "secret"]);
    is_shut_out(&format!("tls://secret@{}", plain.addr()), &files, "");
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn a_forbidden_subject_fails_only_those_who_ask_for_it() {
    let (_upstream, url) = nats_allowing(r#""fanwire.open.>", "_INBOX.>""#);
    let node = node::start(&url, &[]);
    let mut listener = subscriber(&node, &["open.a"]);
    let mut client = node.client();
    for _ in 0..50 {
        assert_error(&client.call("SUBSCRIBE open.b closed"), "Permissions Violation");
        assert_error(&client.call("PSUBSCRIBE closed.a* closed.b*"), "Permissions Violation");
        client.send("PUBLISH open.a 1 ; PUBLISH closed x ; PUBLISH open.a 2");
        client.expect("1");
        assert_error(&client.read(), "Permissions Violation");
        client.expect("1");
        listener.expect("message open.a 1");
        listener.expect("message open.a 2");
    }
    // More errors at once than the client library keeps.
    let names: Vec<_> = (0..500).map(|number| format!("closed{number}")).collect();
    client.send(&names.iter().map(|name| format!("PUBLISH {name} x")).collect::<Vec<_>>().join(" ; "));
    names.iter().for_each(|_| assert_error(&client.read(), "the upstream refused"));
    assert_error(&client.call(&format!("SUBSCRIBE {}", names.join(" "))), "the upstream refused");
    client.publish("open.a", "3");
    listener.expect("message open.a 3");
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn a_forbidden_inbox_is_explained() {
    let (_upstream, url) = nats_allowing(r#""fanwire.>""#);
    is_shut_out(&url, &[], "_INBOX");
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn a_subscription_beyond_the_server_s_limit_is_refused() {
    // The node's inbox takes one.
    let upstream = nats_with("max_subscriptions: 2");
    let node = node::start(&url("nats", &upstream), &[]);
    let mut listener = subscriber(&node, &["a"]);
    assert_error(&listener.call("SUBSCRIBE b"), "maximum subscriptions");
    node.client().publish("a", "x");
    listener.expect("message a x");
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn a_forbidden_name_with_letters_new_to_the_server_harms_nobody_else() {
    let (_upstream, url) = nats_allowing(r#""fanwire.open", "_INBOX.>""#);
    let node = node::start(&url, &[]);
    let mut listener = subscriber(&node, &["open"]);
    for command in ["PUBLISH no.\u{31350}a\u{870} x", "SUBSCRIBE no.\u{31350}"] {
        assert_error(&node.client().call(command), "Permissions Violation");
    }
    node.client().publish("open", "x");
    listener.expect("message open x");
}
