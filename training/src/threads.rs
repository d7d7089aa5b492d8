//! Threads on which a full-size model can train.

use std::thread::Builder;

/// Runs `work` on a thread for each of the `tasks`, and returns how each ended. The threads are `name` and a number.
///
/// They have a large stack: Burn walks its graph by recursion, and a full-size one is deep.
pub fn on_threads<T: Send, R: Send>(
    name: &str,
    tasks: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<std::thread::Result<R>> {
    let work = &work;
    std::thread::scope(|scope| {
        let start = |(index, task)| {
            let thread = Builder::new().name(format!("{name} {index}")).stack_size(64 << 20);
            thread.spawn_scoped(scope, move || work(task)).expect("the system allows another thread")
        };
        let threads = Vec::from_iter(tasks.into_iter().enumerate().map(start));
        threads.into_iter().map(|thread| thread.join()).collect()
    })
}

/// The result of such a thread, or its panic on this one.
pub fn joined<R>(ended: std::thread::Result<R>) -> R {
    ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
