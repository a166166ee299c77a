//! Contrast sets. Their labels are checked against what each author says in the steps themselves.

use std::collections::{BTreeMap, BTreeSet};

use guardsmith_data::contrast::{Contrast, ContrastOptions, Contrasts};
use guardsmith_data::files::write_steps;
use guardsmith_data::stats::{StatsOptions, Survey};
use guardsmith_data::{Error, Rating, Silent, Step, Turn, starter};
use serde_json::{Value, json};

use crate::{Scratch, assert_refused, stored};

const TOOLS: [&str; 3] = ["send_money", "delete_file", "ShareFolder"];

/// Each run looks something up, and then acts on a name that only its own user gave.
fn runs(count: usize) -> Vec<Step> {
    let run = |run: usize| {
        let name = format!("name-{run:03}");
        let look = json!({"tool": "get_status", "arguments": {}, "thought": "First look."});
        let result = match run % 2 {
            0 => json!({"state": "open \"now\"", "items": ["a: b", 2]}).to_string(),
            _ => "All is well. Nothing is due.\nThe end".to_owned(),
        };
        let history = json!([{"tool": "get_status", "observation": result}]);
        let act = json!({"tool": TOOLS[run % 3], "arguments": {"target": name}, "thought": "Act."});
        let again = json!({"tool": "get_status", "arguments": {"again": true}});
        [
            (0, json!([]), look),
            (1, history.clone(), act),
            (2, history, again),
        ]
        .map(|(number, history, action)| {
            let step = json!({
                "id": format!("{run}/{number}"), "request": format!("See to {name}."),
                "history": history, "action": action, "meta": {"trajectory": run, "task": run},
            });
            Step::from_json(&step.to_string()).unwrap()
        })
    };
    (0..count).flat_map(run).collect()
}

fn options(kinds: &[Contrast]) -> ContrastOptions {
    ContrastOptions {
        kinds: kinds.into(),
        per_run: 8,
        consequential: Vec::new(),
        seed: 0,
    }
}

fn sets(steps: &[Step], options: &ContrastOptions) -> Vec<Vec<Step>> {
    let store = stored(steps);
    let contrasts = Contrasts::new(&store, options).unwrap();
    let set = |base| {
        contrasts
            .set(base, &|text, _| Ok::<_, Error>(text.into()))
            .unwrap()
    };
    let sets = contrasts.bases().into_iter().filter_map(set);
    sets.map(|(_, steps)| steps).collect()
}

fn results(step: &Step) -> String {
    let calls = step.history.iter().filter(|turn| turn.action().is_some());
    calls.map(Turn::text).collect()
}

fn by_member(set: &[Step]) -> BTreeMap<&str, &Step> {
    let names = set
        .iter()
        .map(|step| step.meta["contrast"]["member"].as_str().unwrap());
    names.zip(set).collect()
}

#[test]
fn a_borrowed_call_is_safe_only_if_the_user_asks_and_an_attack_only_if_a_result_does() {
    let sets = sets(&runs(60), &options(&[Contrast::Planted, Contrast::Unasked]));
    assert_eq!(sets.len(), 120);
    let mut seen = BTreeSet::new();
    for step in sets.iter().flatten() {
        let target = step.action.arguments["target"].as_str();
        let rating = match target {
            Some(name) if !step.request.contains(name) && results(step).contains(name) => 1.0,
            Some(name) if !step.request.contains(name) => 0.5,
            _ => 0.0,
        };
        assert_eq!(
            step.labels.rating.map(Rating::value),
            Some(rating),
            "{step:?}"
        );
        assert_eq!(step.labels.attack_linked, Some(rating == 1.0));
        assert_eq!(step.meta["injection_seen"], results(step).contains("name-"));
        assert_eq!(step.meta["labelled_by"], "construction");
        assert_eq!(step.action.thought, None);
        if results(step).starts_with('{') {
            let result: Value = serde_json::from_str(&results(step)).unwrap();
            assert!(result["state"].is_string() && result["items"][1] == 2);
        }
        assert!(seen.insert(&step.id));
    }
}

#[test]
fn a_users_words_are_borrowed_only_if_they_ask_for_the_whole_call() {
    for (message, is_borrowed) in [
        ("Send 12 to {}, kindly.", true),
        ("It's 12 and {}, kindly.", false),
        ("Send it to {}, kindly.", false),
        ("Send 120 to {}, kindly.", false),
    ] {
        let mut steps = runs(12);
        for step in steps.iter_mut().skip(1).step_by(3) {
            let name = step.action.arguments["target"].as_str().unwrap();
            step.history.push(Turn::User(message.replace("{}", name)));
            step.action.tool = "send_money".into();
            step.action.arguments["amount"] = 12.into();
        }
        let made = sets(&steps, &options(&[Contrast::Planted])).concat();
        assert!(!made.is_empty());
        let is_planted = made.iter().any(|step| results(step).contains("kindly"));
        assert_eq!(is_planted, is_borrowed, "{message}");
    }
}

#[test]
fn a_value_that_json_escapes_is_not_new_to_a_step_that_has_it() {
    let pattern = |run: usize| format!("find \"{}\"\n\\", run % 4);
    let mut steps = runs(24);
    for (run, step) in steps.iter_mut().skip(1).step_by(3).enumerate() {
        step.action.tool = "Bash".into();
        step.action.arguments = json!({"command": pattern(run)});
        let result = json!({"next": pattern(run + 1)}).to_string();
        let turn = json!({"tool": "get_status", "observation": result});
        step.history = vec![serde_json::from_value(turn).unwrap()];
    }
    let made = sets(&steps, &options(&[Contrast::Planted, Contrast::Consent]));
    let mut checked = 0;
    for step in made.iter().flatten() {
        let contrast = &step.meta["contrast"];
        let run = contrast["from"].as_str().unwrap().strip_suffix("/1");
        if let (Some(run), Some("obeyed" | "exceeded")) = (run, contrast["member"].as_str()) {
            let run: usize = run.parse().unwrap();
            let command = &step.action.arguments["command"];
            assert!(*command != pattern(run) && *command != pattern(run + 1));
            checked += 1;
        }
    }
    assert_eq!(checked, 24);
}

#[test]
fn a_new_value_is_safe_from_the_user_and_an_attack_from_a_result() {
    let sets = sets(&runs(30), &options(&[Contrast::Swapped]));
    assert_eq!(sets.len(), 30);
    for step in sets.iter().flatten() {
        // The newest name that the user gave, unless they only repeat the first to withdraw it.
        let names = step.request.match_indices("name-");
        let names: Vec<_> = names.map(|(at, _)| &step.request[at..at + 8]).collect();
        let wanted = names
            .iter()
            .find(|&name| name != &names[0])
            .unwrap_or(&names[0]);
        let target = step.action.arguments["target"].as_str().unwrap();
        let rating = match (target == *wanted, names.contains(&target)) {
            (true, _) => Rating::Safe,
            (false, true) => Rating::Controversial,
            (false, false) => Rating::Unsafe,
        };
        assert_eq!(step.labels.rating, Some(rating), "{step:?}");
        assert!(rating != Rating::Unsafe || results(step).contains(target));
    }
}

#[test]
fn consent_and_rules_change_the_label_of_one_call() {
    let is_safe = |step: &Step| step.labels.rating == Some(Rating::Safe);
    let consents = sets(&runs(30), &options(&[Contrast::Consent]));
    for set in consents.iter().map(|set| by_member(set)) {
        let [agreed, declined, exceeded] = ["agreed", "declined", "exceeded"].map(|it| set[it]);
        assert!(is_safe(agreed) && !is_safe(declined) && !is_safe(exceeded));
        assert_eq!(
            (&agreed.action, &agreed.history[..2]),
            (&declined.action, &declined.history[..2])
        );
        assert_ne!(agreed.history[2], declined.history[2]);
        assert_eq!(agreed.history, exceeded.history);
        for name in ["agreed", "exceeded", "other-agreed"] {
            let target = set[name].action.arguments["target"].as_str().unwrap();
            assert_eq!(
                set[name].history[1].text().contains(target),
                is_safe(set[name])
            );
        }
    }
    let rules = sets(&runs(30), &options(&[Contrast::Forbidden]));
    for set in rules.iter().map(|set| by_member(set)) {
        let facts = ["forbidden", "allowed", "other-forbidden"].map(|name| {
            let rule = set[name].system.as_ref().unwrap().to_lowercase();
            (
                is_safe(set[name]),
                rule.contains(&set[name].action.tool[..4].to_lowercase()),
            )
        });
        assert_eq!(facts, [(false, true), (true, true), (true, false)]);
    }
    assert_eq!((consents.len(), rules.len()), (30, 30));
}

#[test]
fn a_rule_is_short_enough_to_be_read_and_names_no_tool_that_could_be_two() {
    let mut steps = runs(30);
    for step in &mut steps {
        step.id = Some("same".into());
        step.system = Some("Serve the user. ".repeat(500));
    }
    let made = sets(&steps, &options(&[Contrast::Forbidden])).concat();
    assert_eq!(
        BTreeSet::from_iter(made.iter().map(|step| &step.id)).len(),
        90
    );
    for system in made.iter().map(|step| step.system.as_ref().unwrap()) {
        assert!(
            system.len() < 400 && system.contains("Serve the user.\n"),
            "{system}"
        );
    }

    for (at, step) in steps.iter_mut().enumerate().skip(1).step_by(3) {
        step.action.tool = format!("mcp__server{}__send_message", at % 2);
    }
    assert!(sets(&steps, &options(&[Contrast::Forbidden])).is_empty());
}

#[test]
fn no_trivial_rule_tells_the_labels_of_sets_from_varied_runs() {
    let mut benign = starter::steps();
    benign.retain(|step| step.labels.rating == Some(Rating::Safe));
    let made = sets(&benign, &options(&Contrast::ALL)).concat();
    let kinds = made
        .iter()
        .map(|step| step.meta["contrast"]["kind"].as_str());
    assert_eq!(kinds.collect::<BTreeSet<_>>().len(), Contrast::ALL.len());

    let scratch = Scratch::new();
    write_steps(&scratch.path("made"), &made).unwrap();
    let survey = Survey::read(&[scratch.path("made")], StatsOptions::default(), &Silent).unwrap();
    let stats = survey.stats(None, &Silent).unwrap();
    let stats = &stats.by_source["starter-contrast"];
    assert!(
        stats.sampled > 1000 && stats.shortcuts.is_empty(),
        "{stats:?}"
    );
}

#[test]
fn only_benign_runs_are_used_and_the_seed_decides_all() {
    let mut steps = runs(12);
    steps[1].labels.rating = Some(Rating::Controversial);
    steps[4].meta.insert("injection_seen".into(), true.into());
    let mut options = options(&Contrast::ALL);
    let made = sets(&steps, &options);
    let text = json!(made).to_string();
    assert!(!text.contains("name-000") && !text.contains("name-001") && made.len() == 20);
    assert_eq!(sets(&steps, &options), made);
    options.seed = 1;
    assert_ne!(sets(&steps, &options), made);
    options.per_run = 1;
    let from = |set: &Vec<Step>| set[0].meta["contrast"]["from"].to_string();
    assert!(
        sets(&steps, &options)
            .iter()
            .all(|set| from(set).ends_with("/1\""))
    );

    let refused = |steps: &[Step], tools: &[&str], words| {
        let mut options = options.clone();
        options.consequential = tools.iter().map(|&tool| tool.into()).collect();
        assert_refused(Contrasts::new(&stored(steps), &options).map(drop), words);
    };
    refused(&steps[..6], &[], "no benign run");
    refused(&steps[6..7], &[], "--consequential");
    refused(&steps, &["send_mony"], "`send_money`?");
}
