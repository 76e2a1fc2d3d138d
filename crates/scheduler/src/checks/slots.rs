//! Shares out the calls that checks make, so that one target that hangs starves nobody else.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Calls in flight at once for one Check in one namespace.
pub const CALL_SHARE: usize = 16;
/// The share of a `job` Check. It is larger, since a Job may run for long and costs the agent only a watch.
pub const JOB_SHARE: usize = 200;
/// Calls and Jobs in flight at once for all Checks together, since each takes a socket.
const MAX_CALLS: usize = 2048;

pub struct Slots {
    all: Arc<Semaphore>,
    /// By Check and namespace.
    shares: Mutex<HashMap<(String, String), Weak<Semaphore>>>,
}

/// The right to make one call.
pub struct Slot {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Default for Slots {
    fn default() -> Slots {
        Slots { all: Arc::new(Semaphore::new(MAX_CALLS)), shares: Mutex::default() }
    }
}

impl Slots {
    pub async fn take(&self, check: &str, namespace: &str, share: usize) -> Slot {
        let of_share = self.share(check, namespace, share).acquire_owned().await.ok();
        Slot { _permits: [of_share, self.all.clone().acquire_owned().await.ok()] }
    }

    fn share(&self, check: &str, namespace: &str, size: usize) -> Arc<Semaphore> {
        let mut shares = self.shares.lock();
        let key = (check.to_owned(), namespace.to_owned());
        if let Some(share) = shares.get(&key).and_then(Weak::upgrade) {
            return share;
        }
        shares.retain(|_, share| share.strong_count() > 0);
        let share = Arc::new(Semaphore::new(size));
        shares.insert(key, Arc::downgrade(&share));
        share
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_check_that_uses_up_its_share_leaves_other_checks_and_namespaces_theirs() {
        let slots = Slots::default();
        let taken: Vec<Slot> =
            (0..100).filter_map(|_| slots.take("hangs", "a", CALL_SHARE).now_or_never()).collect();
        assert_eq!(taken.len(), CALL_SHARE);
        assert!(slots.take("healthy", "a", CALL_SHARE).now_or_never().is_some());
        assert!(slots.take("hangs", "b", CALL_SHARE).now_or_never().is_some());
        drop(taken);
        assert!(slots.take("hangs", "a", CALL_SHARE).now_or_never().is_some());
    }
}
