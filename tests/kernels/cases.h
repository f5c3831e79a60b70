/* The cases of the device suite. Each takes a struct fixture as its state. */
#pragma once

#include "tests/kernels/fixture.h"

static inline struct device *device_of(void **state)
{
    return ((struct fixture *)*state)->device;
}

void sums_in_order_at_any_length_type_and_place(void **state);
void sums_long_tasks_into_sinks_at_any_alignment(void **state);
void sums_the_most_sources_into_the_most_sinks(void **state);
void folding_gives_the_bits_of_one_sum(void **state);
void sums_flush_denormals(void **state);
void copies_every_type_bit_for_bit(void **state);
void copies_a_long_gradient_to_one_sink(void **state);
void converts_every_16_bit_value(void **state);
void rounds_either_side_of_every_tie(void **state);
void flags_what_is_not_finite_in_the_first_sink(void **state);
void flags_only_the_last_source_and_never_clears(void **state);
void scales_sums_at_any_length_type_and_place(void **state);
void weighs_each_source_before_it_is_added(void **state);
void flags_leave_room_for_a_weight(void **state);
void each_task_has_its_own_scale(void **state);
void flags_look_at_the_source_before_it_is_scaled(void **state);

void checksums_match_the_reference_at_any_length_and_alignment(void **state);
void checksums_read_nothing_past_a_range(void **state);
void checksums_do_not_depend_on_how_threads_share_them(void **state);
void checksums_take_any_number_of_ranges(void **state);
void checksums_reach_past_4_gib(void **state);
void checksums_notice_any_flipped_bit(void **state);
void checksums_notice_swapped_elements_and_rows(void **state);
void checksums_notice_negation_and_zeroing(void **state);
void checksums_tell_lengths_and_constants_apart(void **state);

void norms_are_accurate_at_any_scale(void **state);
void norms_follow_the_documented_order(void **state);
void norms_do_not_depend_on_cuts_or_order(void **state);
void norms_keep_what_a_double_would_lose(void **state);
void norms_report_nan_before_infinity(void **state);

void rules_match_the_reference(void **state);
void a_tiny_steady_gradient_leaves_centered_rmsprop_finite(void **state);
void momentum_starts_on_the_step_that_first_uses_it(void **state);
void updates_give_the_baseline_bits_however_cut(void **state);
void a_long_step_all_in_float32_gives_the_baseline_bits(void **state);
void products_round_before_they_flush(void **state);
void a_sink_may_be_one_of_the_sources(void **state);
void tensors_with_different_rules_share_a_call(void **state);

void adafactor_matches_the_reference(void **state);
void adafactor_gives_the_baseline_bits_however_sliced(void **state);
void a_large_adafactor_step_gives_the_baseline_bits(void **state);
void adafactor_gives_the_baseline_bits_for_any_values(void **state);
void muon_matches_the_reference(void **state);
void muon_gives_the_same_bits_however_sliced_or_placed(void **state);
void updates_in_a_row_may_share_a_workspace(void **state);
void stages_reach_past_2_to_the_32_elements(void **state);

void norms_and_updates_take_the_weighted_sum_that_combine_gives(void **state);

void tasks_that_lie_end_to_end_keep_their_own_settings(void **state);

void host_operands_may_be_of_any_size(void **state);
void norms_take_the_most_sources_from_the_host(void **state);
void calls_take_any_number_of_tasks(void **state);
void each_call_sees_the_results_of_those_before(void **state);
void results_are_final_once_polling_reaches_their_mark(void **state);

void work_keeps_its_order_across_streams(void **state);
void reaches_only_its_own_memory(void **state);
void shared_memory_outlives_its_creator(void **state);
void refused_shared_memory_breaks_nothing(void **state);
void pinned_memory_gives_the_same_results(void **state);
