; What every kernel shares: XLA's calling convention, and a team of XLA's own threads.
;
; The caller of @team_fork does any task that no helper has claimed, and waits only for those that are
; running. So a pool that is full, or absent, cannot deadlock it. A helper stays for a while after a
; job, in case another follows. It may start after the call is over, so the team is on the heap
; and counts its owners.
;
; The byte offsets into XLA's structures are those of xla/ffi/api/c_api.h, version 0.3.

%line = type { i64, [7 x i64] }
%helper = type { ptr, i64, i64 }  ; the team, its number, and whether it is present
%team = type {
  i64,            ; 0: the job, as its number << 16 | its tasks; -1 once the call is over
  ptr, ptr, i64,  ; 1-3: the job's function, its frame, and its count of iterations
  ptr, ptr, i64,  ; 4-6: XLA's API, its context, and the most threads to use
  i64,            ; 7: the owners
  [8 x i64],
  %line,          ; 9: the tasks that are done
  [512 x %line],  ; 10: for each task, the last job for which it was claimed
  [64 x %helper]  ; 11
}

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()

; While the tuner records operands, a function that gets each kernel's handler and buffers.
@team_listener = global ptr null

; Run the tasks of a job that nobody has claimed, from this thread's own share onward.
define internal void @drain(ptr %team, i64 %job, i64 %thread) {
entry:
  %tasks = and i64 %job, 65535
  %threads.at = getelementptr %team, ptr %team, i32 0, i32 6
  %threads = load i64, ptr %threads.at
  %scaled = mul i64 %thread, %tasks
  %own = udiv i64 %scaled, %threads
  br label %look
look:
  %k = phi i64 [0, %entry], [%k.next, %skip]
  %turned = add i64 %own, %k
  %task = urem i64 %turned, %tasks
  %claim = getelementptr %team, ptr %team, i32 0, i32 10, i64 %task
  %seen = load atomic i64, ptr %claim monotonic, align 8
  %free = icmp slt i64 %seen, %job
  br i1 %free, label %try, label %skip
try:
  %before = atomicrmw max ptr %claim, i64 %job acq_rel
  %won = icmp slt i64 %before, %job
  br i1 %won, label %run, label %skip
run:  ; The job cannot end before this task does, so its fields are still there.
  %function.at = getelementptr %team, ptr %team, i32 0, i32 1
  %frame.at = getelementptr %team, ptr %team, i32 0, i32 2
  %count.at = getelementptr %team, ptr %team, i32 0, i32 3
  %function = load ptr, ptr %function.at
  %frame = load ptr, ptr %frame.at
  %count = load i64, ptr %count.at
  %low = mul i64 %task, %count
  %high = add i64 %low, %count
  %first = udiv i64 %low, %tasks
  %limit = udiv i64 %high, %tasks
  call void %function(ptr %frame, i64 %thread, i64 %first, i64 %limit)
  %done = getelementptr %team, ptr %team, i32 0, i32 9
  atomicrmw add ptr %done, i64 1 release
  br label %skip
skip:
  %k.next = add i64 %k, 1
  %more = icmp ult i64 %k.next, %tasks
  br i1 %more, label %look, label %out
out:
  ret void
}

; One turn of a wait. After the first thousands it gives way to other threads.
define internal void @idle(i64 %turns) {
  %long = icmp ugt i64 %turns, 20000
  br i1 %long, label %yield, label %out
yield:
  call i32 @sched_yield()
  br label %out
out:
  ret void
}

define internal void @leave(ptr %team) {
  %owners.at = getelementptr %team, ptr %team, i32 0, i32 7
  %owners = atomicrmw sub ptr %owners.at, i64 1 acq_rel
  %last = icmp eq i64 %owners, 1
  %dead = select i1 %last, ptr %team, ptr null
  call void @free(ptr %dead)
  ret void
}

define internal void @help(ptr %helper) {
entry:
  %team = load ptr, ptr %helper
  %thread.at = getelementptr %helper, ptr %helper, i32 0, i32 1
  %thread = load i64, ptr %thread.at
  br label %watch
watch:
  %last = phi i64 [0, %entry], [%job, %work], [%last, %wait]
  %turns = phi i64 [0, %entry], [0, %work], [%turns.next, %wait]
  %job = load atomic i64, ptr %team acquire, align 8
  %over = icmp slt i64 %job, 0
  %bored = icmp ugt i64 %turns, 20500
  %stop = or i1 %over, %bored
  br i1 %stop, label %out, label %compare
compare:
  %new = icmp ne i64 %job, %last
  br i1 %new, label %work, label %wait
work:
  call void @drain(ptr %team, i64 %job, i64 %thread)
  br label %watch
wait:
  call void @idle(i64 %turns)
  %turns.next = add i64 %turns, 1
  br label %watch
out:
  %present = getelementptr %helper, ptr %helper, i32 0, i32 2
  store atomic i64 0, ptr %present release, align 8
  call void @leave(ptr %team)
  ret void
}

; Ask XLA for a helper. If it has no pool, the helper stays marked as present, and is not asked again.
define internal void @hire(ptr %team, ptr %helper, i64 %thread) {
  %request = alloca { i64, ptr, ptr, ptr, ptr }
  %api.at = getelementptr %team, ptr %team, i32 0, i32 4
  %context.at = getelementptr %team, ptr %team, i32 0, i32 5
  %owners = getelementptr %team, ptr %team, i32 0, i32 7
  %api = load ptr, ptr %api.at
  %context = load ptr, ptr %context.at
  %h0 = insertvalue %helper { ptr null, i64 0, i64 1 }, ptr %team, 0
  %h1 = insertvalue %helper %h0, i64 %thread, 1
  store %helper %h1, ptr %helper
  atomicrmw add ptr %owners, i64 1 acq_rel
  %r0 = insertvalue { i64, ptr, ptr, ptr, ptr } { i64 40, ptr null, ptr null, ptr @help, ptr null }, ptr %context, 2
  %r1 = insertvalue { i64, ptr, ptr, ptr, ptr } %r0, ptr %helper, 4
  store { i64, ptr, ptr, ptr, ptr } %r1, ptr %request
  %schedule.at = getelementptr i8, ptr %api, i64 136  ; XLA_FFI_Api.XLA_FFI_ThreadPool_Schedule
  %schedule = load ptr, ptr %schedule.at
  %error = call ptr %schedule(ptr %request)
  %hired = icmp eq ptr %error, null
  br i1 %hired, label %out, label %refused
refused:
  atomicrmw sub ptr %owners, i64 1 acq_rel
  %d = insertvalue { i64, ptr, ptr } { i64 24, ptr null, ptr null }, ptr %error, 2
  store { i64, ptr, ptr } %d, ptr %request
  %destroy.at = getelementptr i8, ptr %api, i64 64  ; XLA_FFI_Api.XLA_FFI_Error_Destroy
  %destroy = load ptr, ptr %destroy.at
  call void %destroy(ptr %request)
  br label %out
out:
  ret void
}

; Call function(frame, thread, first, limit) on each of `tasks` equal ranges of 0 to `count`.
define void @team_fork(ptr %team, ptr %function, ptr %frame, i64 %count, i64 %tasks) {
entry:
  %alone = icmp eq ptr %team, null
  br i1 %alone, label %serial, label %publish
serial:
  call void %function(ptr %frame, i64 0, i64 0, i64 %count)
  ret void
publish:
  %function.at = getelementptr %team, ptr %team, i32 0, i32 1
  %frame.at = getelementptr %team, ptr %team, i32 0, i32 2
  %count.at = getelementptr %team, ptr %team, i32 0, i32 3
  %threads.at = getelementptr %team, ptr %team, i32 0, i32 6
  %done = getelementptr %team, ptr %team, i32 0, i32 9
  store ptr %function, ptr %function.at
  store ptr %frame, ptr %frame.at
  store i64 %count, ptr %count.at
  store atomic i64 0, ptr %done monotonic, align 8
  %threads = load i64, ptr %threads.at
  %last = load atomic i64, ptr %team monotonic, align 8
  %rounded = or i64 %last, 65535
  %numbered = add i64 %rounded, 1
  %job = or i64 %numbered, %tasks
  store atomic i64 %job, ptr %team release, align 8
  br label %roll
roll:
  %thread = phi i64 [1, %publish], [%thread.next, %counted]
  %enough = icmp uge i64 %thread, %threads
  br i1 %enough, label %work, label %ask
ask:
  %helper = getelementptr %team, ptr %team, i32 0, i32 11, i64 %thread
  %present.at = getelementptr %helper, ptr %helper, i32 0, i32 2
  %present = load atomic i64, ptr %present.at acquire, align 8
  %absent = icmp eq i64 %present, 0
  br i1 %absent, label %call, label %counted
call:
  call void @hire(ptr %team, ptr %helper, i64 %thread)
  br label %counted
counted:
  %thread.next = add i64 %thread, 1
  br label %roll
work:
  call void @drain(ptr %team, i64 %job, i64 0)
  br label %watch
watch:
  %turns = phi i64 [0, %work], [%turns.next, %wait]
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %tasks
  br i1 %all, label %out, label %wait
wait:
  call void @idle(i64 %turns)
  %turns.next = add i64 %turns, 1
  br label %watch
out:
  ret void
}

; Append the addresses of the data of a call's operands or results to a list, and return its end.
define internal ptr @unpack(ptr %side, ptr %list) {
entry:
  %size.at = getelementptr i8, ptr %side, i64 16  ; XLA_FFI_Args.size
  %buffers.at = getelementptr i8, ptr %side, i64 32  ; XLA_FFI_Args.args
  %size = load i64, ptr %size.at
  %buffers = load ptr, ptr %buffers.at
  br label %test
test:
  %k = phi i64 [0, %entry], [%k.next, %copy]
  %end = getelementptr ptr, ptr %list, i64 %k
  %more = icmp slt i64 %k, %size
  br i1 %more, label %copy, label %out
copy:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %k
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr i8, ptr %buffer, i64 24  ; XLA_FFI_Buffer.data
  %data = load ptr, ptr %data.at
  store ptr %data, ptr %end
  %k.next = add i64 %k, 1
  br label %test
out:
  ret ptr %end
}

; Say whether XLA only asks about the handler, and if so answer it.
define i1 @ffi_answer(ptr %frame) {
entry:
  %extension.at = getelementptr i8, ptr %frame, i64 8  ; XLA_FFI_CallFrame.extension_start
  %extension = load ptr, ptr %extension.at
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %execute, label %extended
extended:
  %kind.at = getelementptr i8, ptr %extension, i64 8  ; XLA_FFI_Extension_Base.type
  %kind = load i32, ptr %kind.at
  %query = icmp eq i32 %kind, 1
  br i1 %query, label %describe, label %execute
describe:
  %metadata.at = getelementptr i8, ptr %extension, i64 24  ; XLA_FFI_Metadata_Extension.metadata
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr i8, ptr %metadata, i64 8  ; XLA_FFI_Metadata.api_version
  %traits = getelementptr i8, ptr %metadata, i64 32  ; XLA_FFI_Metadata.traits
  store { i64, ptr, i32, i32 } { i64 24, ptr null, i32 0, i32 3 }, ptr %version
  store i32 0, ptr %traits
  ret i1 true
execute:
  ret i1 false
}

; Fill a list with the addresses of the data of a call's operands, and then of its results.
define void @ffi_buffers(ptr %frame, ptr %list) {
  %operands = getelementptr i8, ptr %frame, i64 40  ; XLA_FFI_CallFrame.args
  %results = getelementptr i8, ptr %frame, i64 80  ; XLA_FFI_CallFrame.rets
  %rest = call ptr @unpack(ptr %operands, ptr %list)
  call ptr @unpack(ptr %results, ptr %rest)
  ret void
}

; Answer XLA's query about the handler, or call kernel(buffers, team). `list` has room for the buffers.
define ptr @team_handle(ptr %frame, ptr %handler, ptr %kernel, ptr %list, i64 %threads) {
entry:
  %query = call i1 @ffi_answer(ptr %frame)
  br i1 %query, label %answered, label %execute
answered:
  ret ptr null
execute:
  call void @ffi_buffers(ptr %frame, ptr %list)
  %listener = load atomic ptr, ptr @team_listener monotonic, align 8
  %unheard = icmp eq ptr %listener, null
  br i1 %unheard, label %start, label %report
report:
  call void %listener(ptr %handler, ptr %list)
  br label %start
start:
  %several = icmp ugt i64 %threads, 1
  br i1 %several, label %gather, label %alone
gather:
  %end = getelementptr %team, ptr null, i32 1
  %bytes = ptrtoint ptr %end to i64
  %team = call ptr @calloc(i64 1, i64 %bytes)
  %failed = icmp eq ptr %team, null
  br i1 %failed, label %alone, label %together
alone:
  call void %kernel(ptr %list, ptr null)
  ret ptr null
together:
  %api.from = getelementptr i8, ptr %frame, i64 16  ; XLA_FFI_CallFrame.api
  %context.from = getelementptr i8, ptr %frame, i64 24  ; XLA_FFI_CallFrame.ctx
  %api = load ptr, ptr %api.from
  %context = load ptr, ptr %context.from
  %api.at = getelementptr %team, ptr %team, i32 0, i32 4
  %context.at = getelementptr %team, ptr %team, i32 0, i32 5
  %threads.at = getelementptr %team, ptr %team, i32 0, i32 6
  %owners.at = getelementptr %team, ptr %team, i32 0, i32 7
  store ptr %api, ptr %api.at
  store ptr %context, ptr %context.at
  store i64 %threads, ptr %threads.at
  store i64 1, ptr %owners.at
  call void %kernel(ptr %list, ptr %team)
  store atomic i64 -1, ptr %team release, align 8
  call void @leave(ptr %team)
  ret ptr null
}
