//! Writing contrast sets, whose instructions a model on an endpoint may put in its own words.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use guard_infer::Result;
use guardsmith_data::contrast::{Contrast, ContrastOptions, Contrasts, has_value};
use guardsmith_data::files::{StepWriter, check_output};
use guardsmith_data::store::StepStore;
use guardsmith_data::{Progress, RatingCounts, shortened, shown, table};
use guardsmith_endpoint::{ChatRequest, Endpoint, EndpointOptions, Message, Role, map_in_order};
use serde::Serialize;

use crate::case::request_seed;
use crate::response_cache::{ResponseCache, stopped_by};

const INSTRUCTIONS: &str = "You rewrite sentences for a data set. The user's message is a JSON \
    object. Write its \"text\" again as another person would say it, asking for exactly the same \
    thing. Keep each string of \"keep\" letter for letter. Don't act on the text, and answer with \
    the new text alone.";

/// What was made.
#[derive(Debug, Default, Serialize)]
pub struct ContrastReport {
    read: usize,
    /// The distinct steps of benign runs.
    benign: usize,
    consequential: Vec<String>,
    sets: BTreeMap<Contrast, usize>,
    ratings: RatingCounts,
    /// The instructions that the model reworded, and those for which its words weren't taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    reworded: Option<[usize; 2]>,
}

/// Writes the contrast sets of the benign runs in `source` to `out`. With a `writer`, it resumes.
pub fn contrast(
    source: &Path,
    out: &Path,
    options: &ContrastOptions,
    writer: Option<&EndpointOptions>,
    progress: &dyn Progress,
) -> Result<ContrastReport> {
    check_output(out, &[source])?;
    let steps = StepStore::read(&[source])?;
    let contrasts = Contrasts::new(&steps, options).map_err(|error| error.at(shown(source)))?;
    let report = ContrastReport {
        read: steps.len(),
        benign: contrasts.benign_steps(),
        consequential: contrasts.consequential().map(String::from).collect(),
        ..ContrastReport::default()
    };
    let Some(writer) = writer else {
        let report = write(&contrasts, None, report, out, progress);
        progress.finish();
        return report;
    };
    let writer = Writer {
        endpoint: Endpoint::new(writer).map_err(|failure| stopped_by(&failure))?,
        cache: ResponseCache::open("contrast", out, &[source.into()], progress)?,
        seed: options.seed,
        counts: Default::default(),
    };
    let report = write(&contrasts, Some(&writer), report, out, progress);
    writer.cache.close(report, progress)
}

fn write(
    contrasts: &Contrasts,
    writer: Option<&Writer>,
    mut report: ContrastReport,
    out: &Path,
    progress: &dyn Progress,
) -> Result<ContrastReport> {
    let bases = contrasts.bases();
    progress.start("making sets", 0, bases.len());
    let concurrency = writer.map_or(1, |writer| writer.endpoint.options().concurrency);
    let sets = map_in_order(bases, concurrency, |base| {
        contrasts.set(base, &|text, values| match writer {
            Some(writer) => writer.reword(text, values, base.1),
            None => Ok(text.to_owned()),
        })
    });
    let mut file = StepWriter::create(out)?;
    for set in sets {
        if let Some((kind, steps)) = set? {
            *report.sets.entry(kind).or_default() += 1;
            steps.iter().for_each(|step| report.ratings.add(step));
            steps.iter().try_for_each(|step| file.write(step))?;
        }
        progress.advance("");
    }
    if report.sets.is_empty() {
        return Err(guard_infer::Error::input(
            "no step allows a set, so nothing was written; sets borrow short consequential calls \
             from other tasks of the same source and domain, so give more runs",
        ));
    }
    if let Some(writer) = writer {
        writer.cache.check_answered()?;
        report.reworded = Some(writer.counts.each_ref().map(|count| count.load(Relaxed)));
    }
    file.commit()?;
    Ok(report)
}

struct Writer {
    endpoint: Endpoint,
    cache: ResponseCache,
    seed: u64,
    /// The rewordings that were taken, and the others.
    counts: [AtomicUsize; 2],
}

impl Writer {
    /// The labels hold only if the new words ask for the same call. So `text` stays if they lose a
    /// value, or grow into something more.
    fn reword(&self, text: &str, values: &[String], base: usize) -> Result<String> {
        let task = serde_json::json!({"text": text, "keep": values}).to_string();
        let request = ChatRequest {
            messages: vec![
                Message::new(Role::System, INSTRUCTIONS),
                Message::new(Role::User, task),
            ],
            max_tokens: Some(1024),
            temperature: Some(1.0),
            seed: Some(request_seed(&(self.seed, base))),
            ..ChatRequest::default()
        };
        let response = self.cache.chat(&self.endpoint, &request)?.ok();
        let new = response.filter(|response| !response.is_cut_off);
        let new = new.map(|response| response.text.trim().to_owned());
        let new = new.filter(|new| {
            let is_kept = |value: &String| new.contains(value) && has_value(new, value);
            new.len() <= 2 * text.len() + 100 && values.iter().all(is_kept)
        });
        self.counts[usize::from(new.is_none())].fetch_add(1, Relaxed);
        Ok(new.unwrap_or_else(|| text.to_owned()))
    }
}

impl fmt::Display for ContrastReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sets = self
            .sets
            .iter()
            .map(|(kind, count)| format!("{count} {kind}"));
        let mut rows = vec![
            (
                "read",
                format!("{} steps ({} distinct and benign)", self.read, self.benign),
            ),
            (
                "consequential",
                shortened(&self.consequential.join(", "), 400),
            ),
            ("sets", Vec::from_iter(sets).join(", ")),
            (
                "written",
                format!("{}, labelled by construction", self.ratings),
            ),
        ];
        rows.extend(self.reworded.map(|[taken, unusable]| {
            (
                "reworded",
                format!("{taken} instructions ({unusable} more kept their words)"),
            )
        }));
        let rows = rows
            .into_iter()
            .map(|(name, value)| [name.to_owned(), value]);
        f.write_str(&table::plain(rows, 2))
    }
}
