//! `evenkeel status --watch`, as text: gathers the picture, and keeps it on the screen.

use std::{process::ExitCode, sync::mpsc, thread, time::Duration};

use console::Term;
use evenkeel_agent::{control::Reply, inspection, unix_time};
use evenkeel_plan::{
    board::{self, Picture, Row},
    node_api::{OVERVIEW, Overview, ROLLOUT, STATUS},
    overview,
    rollout::view::View,
    roster::Role,
    status::Status,
};

use super::{ASK_CLUSTER_EVERY, CLUSTER_ANSWERS_WITHIN};
use crate::{
    cluster::Cluster,
    failure::{Failure, Outcome},
    fleet::Fleet,
    output, session,
};

const LOOK_EVERY: Duration = Duration::from_millis(250);
const NODE_ANSWERS_WITHIN: Duration = Duration::from_secs(3);
const PLAIN_WIDTH: usize = 80;
/// To the top left, and then clear. What was on the screen before stays in the terminal's history.
const NEW_PAGE: &str = "\x1b[H\x1b[J";

pub fn run(is_local: bool) -> Outcome {
    session::this_node()?;
    let (news, pictures) = mpsc::channel();
    thread::spawn(move || {
        let blank = |failure: Failure| Picture { trouble: Some(failure.message().into()), ..Picture::default() };
        while news.send(gather(is_local).unwrap_or_else(blank)).is_ok() {
            thread::sleep(ASK_CLUSTER_EVERY);
        }
    });
    let (terminal, mut picture, mut shown) = (Term::stdout(), Picture::default(), String::new());
    let (mut connection, mut status) = (None, None);
    while !output::reader_has_left() {
        connection = connection.or_else(|| session::watch().ok());
        match connection.as_mut().map(|connection| connection.next(LOOK_EVERY)) {
            Some(Ok(Some(Reply::Status(new)))) => status = Some(*new),
            Some(Ok(_)) => {}
            None | Some(Err(_)) => {
                (connection, status) = (None, None);
                thread::sleep(LOOK_EVERY);
            }
        }
        picture = pictures.try_iter().last().unwrap_or(picture);
        let size = terminal.size_checked().map(|(rows, columns)| (usize::from(rows), usize::from(columns)));
        let (rows, columns) = size.unwrap_or((usize::MAX, PLAIN_WIDTH));
        let page = board::draw(status.as_ref(), &picture, unix_time(), columns, rows.saturating_sub(1));
        if page != shown {
            output::data(if size.is_some() { format!("{NEW_PAGE}{page}") } else { format!("{page}\n") })?;
            shown = page;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn gather(is_local: bool) -> Result<Picture, Failure> {
    let mut cluster = Cluster::of_this_node()?;
    let mut picture = Picture { dates: inspection::dates(&cluster.layout, &cluster.node).ok(), ..Picture::default() };
    if is_local {
        return Ok(picture);
    }
    let etcd = thread::spawn(|| Cluster::of_this_node().map(|mut cluster| cluster.etcd_members()).unwrap_or_default());
    match cluster.ask_once(CLUSTER_ANSWERS_WITHIN, async |client| client.get::<Overview>(OVERVIEW).await) {
        Ok(overview) => {
            picture.nodes = overview.nodes.iter().map(Row::from).collect();
            (picture.addons, picture.warnings) = (overview.addons, overview.warnings);
            if cluster.node.role == Role::Controller {
                let view = cluster.ask_once(CLUSTER_ANSWERS_WITHIN, async |client| client.get::<View>(ROLLOUT).await);
                picture.rollout = view.ok();
            }
        }
        Err(why) => (picture.nodes, picture.trouble) = (ask_each_node(&Fleet::of(cluster)), Some(why.to_string())),
    }
    Ok(Picture { etcd: etcd.join().unwrap_or_default(), ..picture })
}

fn ask_each_node(fleet: &Fleet) -> Vec<Row> {
    let ask = fleet.ask_others(NODE_ANSWERS_WITHIN, async |_, client| client.get::<Status>(STATUS).await);
    let answers = fleet.cluster.runtime.block_on(ask).into_iter();
    let rows = answers.map(|(contact, answer)| {
        let fault = answer.map_or_else(|error| Some(error.to_string()), |status| overview::fault(&status));
        Row { name: contact.name.clone(), role: contact.role, note: String::new(), fault }
    });
    let (node, own) = (&fleet.cluster.node, session::status_now());
    let fault = own.map_or(Some("its agent does not answer".into()), |status| overview::fault(&status));
    let own = Row { name: node.identity.name.clone(), role: node.role, note: String::new(), fault };
    [own].into_iter().chain(rows).collect()
}
