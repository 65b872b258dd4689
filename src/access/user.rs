//! One user: its passwords and permissions, built from Redis's rules.

use super::error::{Fault, RuleError};
use super::password::PasswordHash;
use super::{Categories, ChannelDefault, Grant};
use crate::routing::Kind;

const PASSWORDS_MAX: usize = 1024;
const SELECTORS_MAX: usize = 1024;
/// Far above any password or pattern in use.
pub(super) const RULE_BYTES_MAX: usize = 64 * 1024;

/// A user as it stood at one moment.
///
/// [`User::may_run`] and the `may_use_*` methods answer for the user's own rules, which is all that most
/// users have. A command that they refuse is still allowed if one of [`User::grants`] permits both it and
/// all its channels.
#[derive(Clone, Debug)]
pub struct User {
    name: Box<[u8]>,
    enabled: bool,
    no_password: bool,
    /// Means nothing without keys, but is listed.
    sanitize_payload: bool,
    passwords: Vec<PasswordHash>,
    own: Grant,
    selectors: Vec<Grant>,
}

impl User {
    pub(super) fn new(name: &[u8], channels: ChannelDefault) -> Self {
        Self {
            name: name.into(),
            enabled: false,
            no_password: false,
            sanitize_payload: true,
            passwords: Vec::new(),
            own: Grant::new(channels),
            selectors: Vec::new(),
        }
    }

    /// The `default` user of a server on which no users are configured.
    pub(super) fn unrestricted(name: &[u8]) -> Self {
        let mut user = Self::new(name, ChannelDefault::AllChannels);
        (user.enabled, user.no_password) = (true, true);
        for rule in ["allkeys", "allcommands"] {
            user.own.apply(rule.as_bytes()).expect("the rule is valid");
        }
        user
    }

    pub fn name(&self) -> &[u8] {
        &self.name
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    pub fn needs_no_password(&self) -> bool {
        self.no_password
    }

    /// `name` is in lower case, as in `publish` or `client|list`.
    #[inline]
    pub fn may_run(&self, name: &str, categories: Categories) -> bool {
        self.own.commands.allows(name, categories)
    }

    #[inline]
    pub fn may_use_channel(&self, channel: &[u8]) -> bool {
        self.own.channels.allows_channel(channel)
    }

    #[inline]
    pub fn may_use_pattern(&self, pattern: &[u8]) -> bool {
        self.own.channels.allows_pattern(pattern)
    }

    /// Whether the change from `before` calls for a look at the user's subscriptions. As in Redis, a user
    /// that had no channels loses none, not even those that a connection joined under another name.
    pub fn may_have_lost_channels(&self, before: &Self) -> bool {
        before.grants().any(|grant| grant.channels.allows_any())
            && !self.grants().any(|grant| grant.channels.allows_all())
    }

    /// Whether a subscription outlives a change of rules. As in Redis, any grant of the name is enough.
    pub fn may_keep(&self, kind: Kind, name: &[u8]) -> bool {
        self.grants().any(|grant| grant.may_use(kind, name))
    }

    /// The user's own grant, then those of its selectors.
    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        std::iter::once(&self.own).chain(&self.selectors)
    }

    pub fn own_grant(&self) -> &Grant {
        &self.own
    }

    pub fn selectors(&self) -> &[Grant] {
        &self.selectors
    }

    pub fn flags(&self) -> Vec<&'static str> {
        let mut flags = vec![if self.enabled { "on" } else { "off" }];
        flags.extend(self.no_password.then_some("nopass"));
        flags.push(if self.sanitize_payload { "sanitize-payload" } else { "skip-sanitize-payload" });
        flags
    }

    pub fn password_hashes(&self) -> impl ExactSizeIterator<Item = String> {
        self.passwords.iter().map(|hash| hash.to_hex())
    }

    /// The user's line in ACL LIST, which is also a valid line of an `aclfile`.
    pub fn describe(&self) -> Vec<u8> {
        let mut words = vec![b"user".to_vec(), self.name.to_vec(), self.flags().join(" ").into_bytes()];
        words.extend(self.password_hashes().map(|hash| format!("#{hash}").into_bytes()));
        words.push(self.own.describe());
        words.extend(self.selectors.iter().map(|selector| [b"(", &selector.describe()[..], b")"].concat()));
        words.join(&b' ')
    }

    pub(super) fn accepts(&self, password: &PasswordHash) -> bool {
        self.enabled & (self.no_password | password.is_among(&self.passwords))
    }

    /// What `requirepass` does: this password alone, or none if it is empty.
    pub(super) fn with_only_password(mut self, password: &[u8]) -> Self {
        self.no_password = password.is_empty();
        self.passwords = if self.no_password { Vec::new() } else { vec![PasswordHash::of(password)] };
        self
    }

    pub(super) fn with_rules(
        mut self,
        rules: &[impl AsRef<[u8]>],
        channels: ChannelDefault,
    ) -> Result<Self, RuleError> {
        let mut words = rules.iter().map(AsRef::as_ref).enumerate();
        while let Some((position, first)) = words.next() {
            let mut rule = first.to_vec();
            // A selector may arrive as several words.
            while rule.starts_with(b"(") && !rule.ends_with(b")") {
                let Some((_, word)) = words.next() else {
                    return Err(RuleError { position, rule: first.to_vec(), fault: Fault::OpenSelector });
                };
                rule.push(b' ');
                rule.extend_from_slice(word);
            }
            self.apply(&rule, channels).map_err(|fault| RuleError { position, rule, fault })?;
        }
        Ok(self)
    }

    fn apply(&mut self, rule: &[u8], channels: ChannelDefault) -> Result<(), Fault> {
        if rule.len() > RULE_BYTES_MAX {
            return Err(Fault::TooLong(RULE_BYTES_MAX));
        }
        match rule {
            [] => {}
            [b'>', password @ ..] => self.add_password(PasswordHash::of(password))?,
            [b'#', hex @ ..] => self.add_password(PasswordHash::from_hex(hex)?)?,
            [b'<', password @ ..] => self.remove_password(PasswordHash::of(password))?,
            [b'!', hex @ ..] => self.remove_password(PasswordHash::from_hex(hex)?)?,
            [b'(', rules @ .., b')'] => self.add_selector(rules, channels)?,
            _ => match rule.to_ascii_lowercase().as_slice() {
                b"on" => self.enabled = true,
                b"off" => self.enabled = false,
                b"nopass" => (self.no_password, self.passwords) = (true, Vec::new()),
                b"resetpass" => (self.no_password, self.passwords) = (false, Vec::new()),
                b"sanitize-payload" => self.sanitize_payload = true,
                b"skip-sanitize-payload" => self.sanitize_payload = false,
                b"clearselectors" => self.selectors.clear(),
                b"reset" => *self = Self::new(&self.name, channels),
                _ => self.own.apply(rule)?,
            },
        }
        Ok(())
    }

    fn add_password(&mut self, hash: PasswordHash) -> Result<(), Fault> {
        if !hash.is_among(&self.passwords) {
            if self.passwords.len() == PASSWORDS_MAX {
                return Err(Fault::TooMany(PASSWORDS_MAX, "passwords"));
            }
            self.passwords.push(hash);
        }
        self.no_password = false;
        Ok(())
    }

    fn remove_password(&mut self, hash: PasswordHash) -> Result<(), Fault> {
        let at = self.passwords.iter().position(|known| *known == hash).ok_or(Fault::NoSuchPassword)?;
        self.passwords.remove(at);
        Ok(())
    }

    fn add_selector(&mut self, rules: &[u8], channels: ChannelDefault) -> Result<(), Fault> {
        if self.selectors.len() == SELECTORS_MAX {
            return Err(Fault::TooMany(SELECTORS_MAX, "selectors"));
        }
        let mut selector = Grant::new(channels);
        for rule in rules.split(u8::is_ascii_whitespace).filter(|rule| !rule.is_empty()) {
            selector.apply(rule)?;
        }
        self.selectors.push(selector);
        Ok(())
    }
}
