//! Rows that lie apart in a slice. Their bounds are checked once, since checks would be half of the inner loop.

#![allow(unsafe_code)]

use crate::tile::Lines;

/// Rows of `width` values, at even distances.
#[derive(Clone, Copy)]
pub(crate) struct Grid<'a> {
    values: &'a [f32],
    stride: usize,
    rows: usize,
    width: usize,
}

impl<'a> Grid<'a> {
    /// Has as many rows as fit.
    #[inline(always)]
    pub(crate) fn new(values: &'a [f32], stride: usize, width: usize) -> Self {
        let rows = values.len().checked_sub(width).map_or(0, |last_start| last_start / stride + 1);
        Self { values, stride, rows, width }
    }

    /// Gives its first `rows` rows, from `column` on.
    #[inline(always)]
    fn corner(self, rows: usize, column: usize) -> Self {
        assert!(rows <= self.rows && column <= self.width);
        Self { values: &self.values[column..], stride: self.stride, rows, width: self.width - column }
    }

    #[inline(always)]
    pub(crate) fn row(self, index: usize) -> &'a [f32] {
        assert!(index < self.rows);
        let start = index * self.stride;
        // SAFETY: `new` counted only the rows that end within the slice, and `corner` moves no row's end.
        unsafe { self.values.get_unchecked(start..start + self.width) }
    }

    /// Gives the rows at `places`.
    pub(crate) fn pick(self, places: &'a [usize]) -> Picked<'a> {
        Picked { grid: self, places }
    }
}

/// Some rows of a grid.
pub(crate) struct Picked<'a> {
    grid: Grid<'a>,
    places: &'a [usize],
}

impl<'a> Lines<'a> for Grid<'a> {
    #[inline(always)]
    fn for_tile(&mut self, column: usize, depth: usize) -> impl Fn(usize) -> &'a [f32] {
        let grid = self.corner(depth, column);
        move |step| grid.row(step)
    }
}

impl<'a> Lines<'a> for Picked<'a> {
    #[inline(always)]
    fn for_tile(&mut self, column: usize, depth: usize) -> impl Fn(usize) -> &'a [f32] {
        let grid = self.grid.corner(self.grid.rows, column);
        let places = &self.places[..depth];
        move |step| grid.row(places[step])
    }
}
