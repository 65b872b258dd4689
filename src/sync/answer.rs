//! Waits for the answer to a request that was sent to a task through a channel.

use tokio::sync::oneshot;

/// `closed` resolves once the task has dropped its end of the channel. A request that is being sent just
/// then stays in the channel, and `answer` alone would wait for it for ever.
pub async fn answer_unless_closed<T>(
    mut answer: oneshot::Receiver<T>,
    closed: impl Future<Output = ()>,
) -> Option<T> {
    tokio::select! {
        biased;
        answer = &mut answer => answer.ok(),
        () = closed => answer.try_recv().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_close_ends_the_wait_but_loses_no_answer_that_came_before_it() {
        let (_left_in_the_channel, answer) = oneshot::channel::<u8>();
        assert_eq!(answer_unless_closed(answer, async {}).await, None);
        let (sender, answer) = oneshot::channel();
        assert_eq!(answer_unless_closed(answer, async { sender.send(7).unwrap() }).await, Some(7));
    }
}
