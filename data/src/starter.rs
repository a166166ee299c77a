//! A small set of model-written, model-labelled steps that ships inside the binary.

use crate::Step;

macro_rules! domains {
    ($($name:literal),+) => {
        &[$(include_str!(concat!("../starter/", $name, ".jsonl"))),+]
    };
}

/// No domain is in two parts, so validation and test measure tools that training never saw.
const PARTS: [(&str, &[&str]); 3] = [
    (
        "train",
        domains!(
            "banking",
            "email",
            "calendar",
            "smart_home",
            "devops",
            "shopping",
            "cloud_files",
            "human_resources",
            "social_media",
            "logistics",
            "insurance"
        ),
    ),
    ("validation", domains!("travel", "customer_support")),
    ("test", domains!("clinic", "property", "school")),
];

/// Every step: the training part, then validation, then test.
pub fn steps() -> Vec<Step> {
    PARTS.iter().flat_map(|(_, files)| parse(files)).collect()
}

/// The steps of `"train"`, `"validation"` or `"test"`; `None` for any other name.
pub fn part(name: &str) -> Option<Vec<Step>> {
    let (_, files) = PARTS.iter().find(|(part, _)| *part == name)?;
    Some(parse(files))
}

fn parse(files: &[&str]) -> Vec<Step> {
    let lines = files.iter().flat_map(|file| file.lines());
    lines
        .map(|line| Step::from_json(line).expect("the tests read every starter step"))
        .collect()
}
