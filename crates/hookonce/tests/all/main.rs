//! Tests of the real binary, from outside. They are one program, so that they link once.

mod ads;
mod console;
mod databases;
mod delivery;
mod demo;
mod faults;
mod ingest;
mod ledger;
mod manual;
mod operations;
mod payments;
mod providers;
mod public_names;
mod routes;
mod speed;
mod start;
mod support;
