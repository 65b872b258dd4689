//! Fan-out through a whole broker, to subscribers in the same process. No socket is involved.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use fanwire::Broker;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MESSAGES: u64 = 256;

fn fan_out(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let mut group = criterion.benchmark_group("fan_out");
    for subscribers in [1, 100, 1000] {
        let broker = Broker::builder().workers(1).start().unwrap();
        let mut subscriptions: Vec<_> =
            (0..subscribers).map(|_| runtime.block_on(broker.subscribe("c")).unwrap()).collect();
        group.throughput(Throughput::Elements(MESSAGES * subscribers));
        group.bench_function(BenchmarkId::from_parameter(subscribers), |bencher| {
            bencher.iter(|| {
                runtime.block_on(async {
                    for _ in 0..MESSAGES {
                        broker.publish("c", [b'x'; 64]).await.unwrap();
                    }
                    for subscription in &mut subscriptions {
                        for _ in 0..MESSAGES {
                            subscription.recv().await.unwrap().unwrap();
                        }
                    }
                });
            });
        });
    }
}

criterion_group!(benches, fan_out);
criterion_main!(benches);
