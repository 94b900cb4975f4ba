# Each mutant is the state machine with one rule broken, by this edit of sed's.
machine_mutations = {
  'grants_early': 's/CYCLE_OPENING && !awaited/CYCLE_OPENING/',
  'grants_at_any_state': 's/(state == CYCLE_LENT && from_borrower/(from_borrower/',
  'closes_early': 's/CYCLE_RECALLING && !leased/CYCLE_RECALLING/',
  'forgets_a_lease_at_any_death': 's/leased &= !from_borrower/leased = false/',
  'shows_a_release_early': '/CYCLE_RECALLING]/s/STATE_AVAILABLE/STATE_RELEASING/',
  'commits_a_aborted_cycle': 's/ && !machine->aborted//',
  'overlooks_a_death': 's/machine->aborted |= state.*;//',
  'overlooks_an_absence': 's/machine->aborted |= borrower.*;/;/',
  'admits_a_late_traind': 's/ && !training//',
  'commits_any_model': 's/event.models & machine->cycle.models/event.models/',
  'ends_early': '/CYCLE_CLOSING/s/!awaited/!machine->ranks[0].awaited/',
  'counts_only_the_policy': 's/model < MAX_MODELS/model < 1/',
  'stays_aborted': 's/machine->aborted = false;//',
  'ignores_cycle_ids': 's/event.cycle_id == machine->cycle_id/true/',
  'reuses_cycle_ids': 's/machine->cycle_id++;//',
  'waits_for_the_dead': 's/rank->leased &= !from_borrower;//',
  'grants_to_part_of_a_group': 's/machine->degree : 1/1 : 1/',
  'outlives_a_shardd': 's/if (machine->lost)/if (false)/',
}
sed = find_program('sed')
machine_mutants = []
foreach name, edit : machine_mutations
  mutant = 'mutant_' + name
  machine_mutants += shared_module(mutant,
    custom_target(mutant + '.c', input: '../../coordinator/engine/machine.c', output: mutant + '.c',
      command: [sed, edit, '@INPUT@'], capture: true),
    name_prefix: '', include_directories: root, c_args: ['-w', '-O0'])
endforeach

test('core',
  executable('core_test', 'gpu_plans.c', 'sample_jobs.c', 'test_dtype.c', 'test_loss.c',
    'test_machine.c', 'test_message.c', 'test_packer.c', 'test_parallel.c', 'test_planner.c',
    'test_planner_speed.c', 'test_scheduler.c', 'test_shardd.c', 'test_supervisor.c', 'world.c',
    '../../traind/batch.c', '../../traind/loss.c',
    dependencies: [support, tasks, scheduler, dl, libm, xxhash]),
  depends: [shardd, machine_mutants], timeout: 300)
