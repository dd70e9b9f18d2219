//! The functions of nccl.h, as of release 2.32.

mod communicators;
mod operations;
mod passed_on;
mod queries;
mod table;
