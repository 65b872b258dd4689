//! Settings, users and TLS keys, which are read without a lock and replaced as one value.

use std::sync::Arc;

use super::control::Change;
use super::{Hub, off_worker};
use crate::access::Users;
use crate::client::CloseReason;
use crate::delivery::Chore;
use crate::routing::Kind;
use crate::settings::Settings;
use crate::tls;

pub struct Config {
    pub settings: Arc<Settings>,
    pub users: Users,
    /// Present if there is a TLS port.
    pub tls: Option<Arc<tls::ServerConfig>>,
    /// Differs between any two values of one server.
    pub version: u64,
}

impl Config {
    /// Reads the files that the settings name.
    pub fn load(settings: Settings) -> Result<Self, String> {
        let users = settings.load_users().map_err(|error| error.to_string())?;
        Ok(Self { tls: tls::load(&settings.tls)?, users, settings: Arc::new(settings), version: 0 })
    }
}

/// All of these take the control lock, so that no subscription is checked against old users and
/// added after the new ones were enforced.
impl Hub {
    /// Puts new settings in force, with what follows from them: the default user's password, and
    /// the certificates if `reload_tls` is set or their settings changed. On an error nothing changes.
    pub fn replace_settings(
        &self,
        _: &mut Change<'_>,
        settings: Settings,
        reload_tls: bool,
    ) -> Result<(), String> {
        let old = self.config.load_full();
        let tls = if reload_tls || settings.tls != old.settings.tls {
            tls::load(&settings.tls)?
        } else {
            old.tls.clone()
        };
        let users = match settings.requirepass == old.settings.requirepass {
            true => old.users.clone(),
            false => old.users.with_requirepass(&settings.requirepass),
        };
        self.meter.set_limit(settings.maxmemory_clients_bytes());
        if let Some(set_log_level) = &self.hooks.set_log_level {
            set_log_level(settings.loglevel);
        }
        self.config.store(Arc::new(Config {
            settings: Arc::new(settings),
            users,
            tls,
            version: old.version + 1,
        }));
        self.lanes.request(Chore::CheckLimits);
        // A client that was paused by its unsent replies may now be under the limit.
        self.clients.all().iter().filter(|client| client.output_bytes() > 0).for_each(|client| client.wake());
        Ok(())
    }

    /// Puts new users in force. Closes the clients of users that are gone, and the subscribers of
    /// channels that their user may no longer use.
    pub fn replace_users(&self, change: &mut Change<'_>, users: Users) {
        let old = self.config.load_full();
        let new = Arc::new(Config {
            settings: Arc::clone(&old.settings),
            users,
            tls: old.tls.clone(),
            version: old.version + 1,
        });
        self.config.store(Arc::clone(&new));
        off_worker(|| {
            let mut orphans = self.clients.all();
            orphans.retain(|client| new.users.get(&client.identity.lock().user).is_none());
            orphans.iter().for_each(|client| client.close(CloseReason::Revoked));
            change.close_subscribers(CloseReason::Revoked, |member| {
                let name = member.client.identity.lock().user.clone();
                let Some(user) = new.users.get(&name) else { return true };
                let before = old.users.get(&name).filter(|before| !Arc::ptr_eq(before, user));
                let is_revoked = |kind| member.names(kind).any(|name| !user.may_keep(kind, name));
                before.is_some_and(|before| user.may_have_lost_channels(before))
                    && Kind::ALL.into_iter().any(is_revoked)
            });
        });
    }

    /// Reads the `aclfile` and the certificates again. Each is kept as it was if it cannot be read.
    pub fn reload(&self) -> Result<(), String> {
        let mut change = self.begin_change();
        let settings = self.settings();
        let certificates = self.replace_settings(&mut change, Settings::clone(&settings), true);
        let users = match settings.aclfile {
            Some(_) => settings.load_users().map(|users| self.replace_users(&mut change, users)),
            None => Ok(()),
        };
        self.deliver(change.finish());
        certificates.and(users.map_err(|error| error.to_string()))
    }
}
