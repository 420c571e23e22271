//! Due times, retries, ack time-outs, ordered groups and de-duplication. Half the seeds give them to the queues that
//! every story has, so they meet all of its faults.

mod attempts;
mod duplicates;
mod features;
mod flaws;
mod job;
mod order;
mod rest;
mod stability;
mod workload;

pub use self::{
    attempts::{Answer, AttemptId, Attempts, Delivery, Subscription},
    duplicates::Duplicates,
    features::Features,
    flaws::WorkFlaw,
    job::{Job, milliseconds},
    order::{Groups, Sequence},
    stability::Stability,
};
