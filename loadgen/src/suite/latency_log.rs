//! Every latency histogram of a suite, in HdrHistogram's interval log format.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

/// By convention the log's maximum column is in milliseconds.
const NANOS_PER_MILLI: f64 = 1e6;

pub struct LatencyLog {
    file: File,
    serializer: V2DeflateSerializer,
    origin: Instant,
}

impl LatencyLog {
    pub fn create(path: &Path) -> Result<Self> {
        let mut file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        let (mut serializer, now) = (V2DeflateSerializer::new(), SystemTime::now());
        IntervalLogWriterBuilder::new()
            .add_comment("Latency in nanoseconds. Each interval is one round, tagged CASE|SERVER.")
            .with_start_time(now)
            .with_base_time(now)
            .begin_log_with(&mut file, &mut serializer)?;
        Ok(Self { file, serializer, origin: Instant::now() })
    }

    /// Adds a round that has just ended.
    pub fn add(
        &mut self,
        case: &str,
        server: &str,
        took: Duration,
        histogram: &Histogram<u64>,
    ) -> Result<()> {
        let (tag, start) = (format!("{case}|{server}"), self.origin.elapsed().saturating_sub(took));
        Ok(IntervalLogWriterBuilder::new()
            .with_max_value_divisor(NANOS_PER_MILLI)
            .begin_log_with(&mut self.file, &mut self.serializer)?
            .write_histogram(histogram, start, took, Tag::new(&tag))?)
    }
}
