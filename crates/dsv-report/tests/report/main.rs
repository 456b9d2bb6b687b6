//! Tests of the page, the event files and the Fréchet distance.

mod board;
mod browser;
mod drawing;
mod edges;
mod fixture;
mod frechet;
mod mistakes;
mod size;
