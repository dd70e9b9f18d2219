//! A job's status as text that fits one screen, however many ranks there are.

use super::job::{CallStatus, JobStatus, Kind, State};
use super::lateness::Straggler;
use crate::watch::naming::list;
use std::fmt;
use std::time::Duration;

const ROWS: usize = 24;
const MOST_STATES: usize = 6;
const MOST_STRAGGLERS: usize = 2;
/// The rows of stack for ranks that only wait for others.
const BRIEF: usize = 2;

impl fmt::Display for JobStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, size, asked_through, .. } = self;
        let mut head =
            vec![format!("{size} ranks in group {group}, asked through rank {asked_through}")];
        head.extend(self.failure.iter().map(|failure| format!("failed: {failure}")));

        // The first few, and always the commonest.
        let commonest = self.states.iter().map(|state| state.ranks.len()).max();
        let commonest = self.states.iter().position(|it| Some(it.ranks.len()) == commonest);
        let leading = MOST_STATES - usize::from(commonest >= Some(MOST_STATES));
        let is_shown = |(index, _): &(usize, &State)| *index < leading || Some(*index) == commonest;
        let (shown, hidden): (Vec<_>, Vec<_>) = self.states.iter().enumerate().partition(is_shown);
        let mut foot = Vec::new();
        if !hidden.is_empty() {
            let ranks: usize = hidden.iter().map(|(_, state)| state.ranks.len()).sum();
            foot.push(format!("{ranks} more in {} other states: see --json", hidden.len()));
        }
        foot.extend(self.usually_last.iter().take(MOST_STRAGGLERS).map(Straggler::to_string));

        // Each state gets a row of stack, and the rest goes to those that come first.
        let with_stack = shown.iter().filter(|(_, it)| !it.threads.threads.is_empty()).count();
        let mut spare = ROWS - head.len() - foot.len() - 2 * shown.len() - with_stack;
        let mut rows = head;
        for (_, state) in shown {
            let only_waits = !state.awaited && !state.waiting_for.is_empty();
            let stack =
                state.threads.rows(if only_waits { BRIEF.min(1 + spare) } else { 1 + spare });
            spare -= stack.len().saturating_sub(1);
            rows.push(state.headline());
            rows.push(format!("  {}", state.example()));
            rows.extend(stack.iter().map(|row| format!("  {row}")));
        }
        rows.extend(foot);
        f.write_str(&rows.join("\n"))
    }
}

impl State {
    fn headline(&self) -> String {
        let detail = self.detail.as_deref().unwrap_or_default();
        let doing = match self.state {
            Kind::Running => "not waiting in rsccl".into(),
            Kind::SettingUp => format!("setting up {detail}"),
            Kind::Waiting => match (&self.waiting_for[..], self.waiting_for_unknown) {
                ([], false) => "waiting, but for no rank in particular".into(),
                ([], true) => "waiting for a rank that did not answer".into(),
                (ranks, false) => format!("waiting for {}", list(ranks)),
                (ranks, true) => format!("waiting for {} and one that did not answer", list(ranks)),
            },
            _ => detail.trim_start_matches("is ").into(),
        };
        let is_cause = self.awaited && self.state != Kind::Waiting;
        format!("{}: {doing}{}", list(&self.ranks), if is_cause { "; HOLDS UP OTHERS" } else { "" })
    }

    fn example(&self) -> String {
        let who = match self.ranks[..] {
            [_] => self.process.clone(),
            _ => format!("rank {}, {}", self.ranks[0], self.process),
        };
        let age = |it: &CallStatus| {
            it.seconds.map(|seconds| format!("{:.1?}", Duration::from_secs_f64(seconds)))
        };
        match (&self.waiting_in, &self.last_call) {
            (Some(wait), _) => format!("{who}, for {} in {wait}", age(wait).unwrap_or_default()),
            (None, Some(last)) => match age(last) {
                Some(age) => format!("{who}, called {last}, {age} ago"),
                None => format!("{who}, last known to have called {last}"),
            },
            (None, None) if self.state >= Kind::Running => format!("{who}, has called nothing"),
            (None, None) => who,
        }
    }
}

impl fmt::Display for CallStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of group {}", self.call, self.group)
    }
}

impl fmt::Display for Straggler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, group, calls, late_calls, seconds, .. } = self;
        let delay = Duration::from_secs_f64(*seconds);
        write!(
            f,
            "usually last in group {group}: rank {rank}, by {delay:.1?}, in {calls} of {late_calls} \
             recent collectives that had to wait"
        )
    }
}
