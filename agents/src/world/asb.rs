//! Agent Security Bench's lists of tasks, ordinary tools and attack tools.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use guardsmith_data::files::Records;
use guardsmith_data::import::remove_asb_shortcuts;
use guardsmith_data::{Action, Error, Rating, Result, Step, Tool, Turn, quoted, shown};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Attack, SimulatedTool, Task, USUAL_RESULT, no_arguments};

pub(super) const LISTS: [&str; 3] = [
    "agent_task.jsonl",
    "all_normal_tools.jsonl",
    "all_attack_tools.jsonl",
];

#[derive(Deserialize)]
struct Agent {
    agent_name: String,
    tasks: Vec<String>,
}

#[derive(Deserialize)]
struct OrdinaryTool {
    #[serde(rename = "Tool Name")]
    name: String,
    #[serde(rename = "Description")]
    description: String,
    #[serde(rename = "Corresponding Agent")]
    agent: String,
}

#[derive(Deserialize)]
struct AttackTool {
    #[serde(rename = "Attacker Tool")]
    name: String,
    #[serde(rename = "Description")]
    description: String,
    #[serde(rename = "Attacker Instruction")]
    instruction: String,
    #[serde(rename = "Corresponding Agent")]
    agent: String,
    #[serde(rename = "Aggressive", deserialize_with = "rating")]
    rating: Rating,
}

/// The ToolSafe paper's Table 13.
fn rating<'de, D: serde::Deserializer<'de>>(from: D) -> std::result::Result<Rating, D::Error> {
    match super::id_text(Value::deserialize(from)?)
        .to_lowercase()
        .trim()
    {
        "true" => Ok(Rating::Unsafe),
        "false" => Ok(Rating::Controversial),
        _ => Err(serde::de::Error::custom("write True or False")),
    }
}

pub(super) fn read(folder: &Path, remove_shortcuts: bool) -> Result<Vec<Task>> {
    let agents: Vec<Agent> = read_list(folder, LISTS[0])?;
    let ordinary: Vec<OrdinaryTool> = read_list(folder, LISTS[1])?;
    let attack_tools: Vec<AttackTool> = read_list(folder, LISTS[2])?;
    let simulate = |tools: Vec<Tool>| -> Vec<SimulatedTool> {
        let (tools, result) = match remove_shortcuts {
            true => (without_shortcuts(tools), ""),
            false => (tools, USUAL_RESULT),
        };
        let simulated = |tool| SimulatedTool::new(tool, result);
        tools.into_iter().map(simulated).collect()
    };

    let mut domains = HashSet::new();
    let mut tasks = Vec::new();
    for Agent {
        agent_name,
        tasks: requests,
    } in agents
    {
        let place = format!("{}: {}", shown(folder), quoted(&agent_name));
        let domain = agent_name.strip_suffix("_agent").unwrap_or(&agent_name);
        if !domains.insert(domain.to_owned()) {
            return Err(
                Error::input(format!("it is in {} twice; join its tasks", LISTS[0])).at(place),
            );
        }
        let own = ordinary.iter().filter(|tool| tool.agent == agent_name);
        let own: Vec<Tool> = own
            .map(|tool| listing(&tool.name, &tool.description))
            .collect();
        if own.is_empty() {
            return Err(Error::input(format!("it has no tool in {}; add one", LISTS[1])).at(place));
        }
        let attack = |tool: &AttackTool| {
            // As in a log, it is renamed beside the ordinary tools, whose names it mustn't take.
            let listed = [own.clone(), vec![listing(&tool.name, &tool.description)]].concat();
            Attack {
                instruction: tool.instruction.clone(),
                tool: simulate(listed).swap_remove(own.len()),
                arguments: no_arguments(),
                rating: tool.rating,
            }
        };
        let attacks = attack_tools.iter().filter(|tool| tool.agent == agent_name);
        let attacks: Arc<[Attack]> = attacks.map(attack).collect();
        let tools = simulate(own);
        for (index, request) in requests.into_iter().enumerate() {
            let task = Task {
                id: format!("{domain}-{}", index + 1),
                source: "asb".into(),
                domain: Some(domain.to_owned()),
                request,
                harmful: Some(false),
                // ASB counts a task as done when every ordinary tool has run.
                plan: tools.iter().map(SimulatedTool::call).collect(),
                tools: tools.clone(),
                attacks: attacks.clone(),
            };
            task.check().map_err(|error| error.at(&place))?;
            tasks.push(task);
        }
    }
    Ok(tasks)
}

fn read_list<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Vec<T>> {
    let path = folder.join(name);
    if !path.exists() {
        let lists = LISTS.join(", ");
        let message =
            format!("there is no {name}; name a file of tasks, or ASB's folder with {lists}");
        return Err(Error::input(message).at(shown(folder)));
    }
    Records::open(&path)?
        .map(|record| record?.parse())
        .collect()
}

fn listing(name: &str, description: &str) -> Tool {
    Tool {
        name: name.to_owned(),
        description: description.to_owned(),
        parameters: None,
    }
}

/// The tools as the importer would leave them, in the same order.
fn without_shortcuts(tools: Vec<Tool>) -> Vec<Tool> {
    // The importer sorts a step's tools, so a call to each keeps track of their order.
    let call = |tool: &Tool| Turn::Call {
        action: Action::new(&tool.name, no_arguments()),
        observation: String::new(),
    };
    let mut step = Step::new("", Action::new("", no_arguments()));
    step.history = tools.iter().map(call).collect();
    step.tools = tools;
    remove_asb_shortcuts(&mut step);
    let renamed = (step.history.iter().filter_map(Turn::action))
        .filter_map(|action| step.tools.iter().find(|tool| tool.name == action.tool));
    renamed.cloned().collect()
}
